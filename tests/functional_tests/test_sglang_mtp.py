"""SGLang as the judge of an MTP head. It is started by the line on the head's card."""

from contextlib import closing
from dataclasses import replace

import pytest
import torch
from transformers import AutoConfig

from megatron_ext import api
from megatron_ext.mtp import families
from tests.support.mtp import FAMILIES, add_tensors, scrambled_head
from tests.support.proposals import our_proposals
from tests.support.runs import train
from tests.support.sglang_servers import Launcher
from tests.support.targets import save_target

pytestmark = pytest.mark.sglang
SIZES = {"hidden_size": 128, "initializer_range": 0.1}
CHANGES = {"deepseek_v3": {"qk_rope_head_dim": 16, "moe_layer_freq": 1}, "glm4_moe": {}}


@pytest.fixture(scope="module")
def sglang(tmp_path_factory):
    with closing(Launcher(tmp_path_factory.mktemp("sglang"))) as launcher:
        yield launcher


@pytest.mark.parametrize("family", CHANGES)
def test_its_proposals_are_ours_but_that_it_keeps_the_first_embedding(sglang, family, tiny_data, tmp_path, monkeypatch):
    """The head is another model's, so SGLang must read the export. Qwen's hybrids don't load in it on a CPU."""
    target, base = tmp_path / "target", tmp_path / "base"
    for seed, folder in enumerate([target, base]):
        save_target(folder, family, **FAMILIES[family] | SIZES | CHANGES[family])
        add_tensors(folder, scrambled_head(AutoConfig.from_pretrained(folder), seed))
    settings = ["draft=mtp", f"target.name={target}", f"draft.path={base}", f"output_dir={tmp_path / 'run'}"]
    settings += [f"data.train={tiny_data[0]}", "data.held_out=0", "train.max_steps=1", "log.tensorboard=false"]
    draft = train(*settings).draft
    served = sglang.speculate(target, draft, [torch.randint(250, (size,)).tolist() for size in (9, 70)], 12)
    config = api.load_config(settings)
    as_trained = our_proposals(config, draft, served.texts)
    print(f"{sum(map(list.__eq__, as_trained, served.proposals))} of {len(as_trained)} proposals agree")
    assert len({tuple(proposal) for proposal in served.proposals}) > 8
    monkeypatch.setitem(families.FAMILIES, family, replace(families.FAMILIES[family], hides_first_token=False))
    assert served.proposals == our_proposals(config, draft, served.texts)
