"""What `preflight` checks besides the layout: the kernels, and the real target."""

import re

import pytest

from megatron_ext import api
from megatron_ext.run import resolve
from megatron_ext.stages import run
from megatron_ext.target.model import Target
from tests.support.runs import recipe

pytestmark = pytest.mark.slow


def test_it_checks_the_kernels_and_a_packed_pass_of_the_target(tiny_run):
    output = recipe("preflight", *tiny_run, "draft.kernels=triton", env={"TRITON_INTERPRET": "1"})
    assert "packed conversations, with our triton attention" in output
    assert re.findall(r"pass  (.*): error", output)[6:] == ["fused kernels", "target's packed pass"]


def test_it_fails_for_a_target_that_goes_wrong_only_in_longer_conversations(tiny_run, monkeypatch):
    honest = Target.read

    def read(self, tokens, lengths):
        faulty = self.mode.attention and max(lengths) > 100
        return honest(self, tokens, [len(tokens)] if faulty else lengths)

    monkeypatch.setattr(Target, "read", read)
    with pytest.raises(api.UserError, match=r"failed: target's packed pass\. Set draft\.kernels=torch, or"):
        run("preflight", api.load_config(tiny_run))


def test_the_kernels_are_tried_at_the_vocabulary_of_the_loss(tiny_run, monkeypatch):
    tried = []
    monkeypatch.setattr("megatron_ext.stages.preflight._check_layout", lambda *_: [])
    monkeypatch.setattr(resolve, "choose_kernels", lambda _, sizes, *__: tried.append(sizes.vocab_size) or "torch")
    run("preflight", api.load_config([*tiny_run, "draft.loss_vocab_size=50", "draft.freeze_head=true"]))
    assert tried == [50]


def test_a_target_that_is_not_there_is_said_to_be_unchecked(tmp_path, log):
    assert len(run("preflight", api.load_config([f"target.name={tmp_path}", f"output_dir={tmp_path}"]))) == 6
    assert re.search("packed pass is not checked.*no config.json", log.text)
