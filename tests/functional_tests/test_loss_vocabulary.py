"""A loss over the most frequent tokens, for a draft that guesses among all."""

import pytest
import torch
from safetensors.torch import load_file

from megatron_ext import api
from tests.support.ranks import on_ranks
from tests.support.runs import column, draft_difference, train, train_on_rank

pytestmark = pytest.mark.slow

FROZEN = ["draft.freeze_head=true", "train.max_steps=4"]
NARROW_LOSS = [*FROZEN, "draft.vocab_size=null", "draft.loss_vocab_size=16"]


def test_it_trains_as_a_pruned_draft_does_and_exports_the_targets_whole_head(plain_run, tiny_target, tmp_path):
    pruned = train(*plain_run, *FROZEN, "draft.vocab_size=16", f"output_dir={tmp_path / 'pruned'}").draft
    whole = train(*plain_run, *NARROW_LOSS).draft
    assert column(tmp_path / "run", "loss") == column(tmp_path / "pruned", "loss")
    ours, theirs, target = (load_file(f"{folder}/model.safetensors") for folder in (whole, pruned, tiny_target))
    assert torch.equal(ours.pop("lm_head.weight"), target["lm_head.weight"])
    assert theirs.keys() - ours.keys() == {"lm_head.weight", "d2t", "t2d"}
    assert all(torch.equal(weight, theirs[name]) for name, weight in ours.items())


def test_it_resumes_exactly_and_is_the_same_on_two_ranks(plain_run, tmp_path):
    settings = [*plain_run, *NARROW_LOSS]
    train(*settings, f"output_dir={tmp_path / 'unbroken'}")
    train(*settings, "train.exit_after_steps=2")
    train(*settings)
    assert draft_difference(tmp_path / "run", tmp_path / "unbroken") == 0
    on_ranks(2, train_on_rank, [*settings, "parallel=fsdp", f"output_dir={tmp_path / 'sharded'}"])
    assert column(tmp_path / "sharded", "loss") == pytest.approx(column(tmp_path / "unbroken", "loss"), rel=1e-5)


def test_a_block_drafter_too_trains_as_a_pruned_one_does(plain_run, tmp_path):
    dflash = [*plain_run, "draft=dflash", "draft.layers=1"]
    train(*dflash, *FROZEN, "draft.vocab_size=16", f"output_dir={tmp_path / 'pruned'}")
    assert "lm_head.weight" not in load_file(train(*dflash, *NARROW_LOSS).draft / "model.safetensors")
    assert column(tmp_path / "run", "loss") == pytest.approx(column(tmp_path / "pruned", "loss"), rel=1e-6)


def test_it_needs_a_frozen_head():
    with pytest.raises(api.UserError, match=r"Set draft\.freeze_head=true"):
        api.load_config(["draft.freeze_head=false", "draft.loss_vocab_size=16"])
