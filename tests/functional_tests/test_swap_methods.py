"""After a swap, vLLM proposes what the new draft does, for each method. VLLM_PYTHON is its Python."""

import json
import os
import re
import shutil
import subprocess

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from megatron_ext import api
from tests.support.mtp import FAMILIES, add_tensors, scrambled_head
from tests.support.proposals import cards_options, export_scrambled, our_proposals
from tests.support.runs import ROOT, train
from tests.support.targets import save_target

pytestmark = pytest.mark.serving
SIZES = {"hidden_size": 128, "vocab_size": 320, "initializer_range": 0.1}
IN_FP32 = ["target.dtype=float32", "precision=fp32", "data.held_out=0", "log.tensorboard=false", "train.max_steps=1"]
BLOCK = ["draft.layers=2", "draft.block.markov_rank=16"]
DRAFTS = {  # By vLLM's runner.
    "V1": [["draft=eagle3"], ["draft=dflash", *BLOCK, "draft.vocab_size=null"]],
    "V2": [["draft=dspark", *BLOCK], ["draft=dflash2", *BLOCK, "draft.vocab_size=null"]],
}
HEADS = {
    "qwen3_5_moe_text": {"layer_types": ["full_attention"] * 2},
    "deepseek_v3": {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "v_head_dim": 32},  # Its CPU kernel's only sizes.
}


def job_for(config, draft):
    """The engine starts with a draft that differs from this one in every tensor, `d2t` too."""
    first = shutil.copytree(draft, f"{draft}-first")
    tensors = load_file(draft / "model.safetensors")
    others = {name: one + 0.1 * torch.randn_like(one) for name, one in tensors.items() if one.is_floating_point()}
    others |= {"d2t": 320 - len(tensors["d2t"]) + 0 * tensors["d2t"]} if "d2t" in tensors else {}
    save_file(tensors | others, f"{first}/model.safetensors", {"format": "pt"})
    places = {"target": config.target.name, "draft": str(draft), "options": cards_options(draft)}
    method = re.search(r'"method": "(\w+)"', (draft / "README.md").read_text())[1]
    prompts = [torch.randint(250, (size,)).tolist() for size in (1, 9, 30)]
    return places | {"method": method, "prompts": prompts, "num_draft_tokens": 3, "max_new_tokens": 6}


def swapped_by_vllm(jobs):
    command = [os.environ["VLLM_PYTHON"], "-P", ROOT / "tests" / "support" / "vllm_swaps.py"]
    done = subprocess.run(command, input=json.dumps(jobs), capture_output=True, text=True, timeout=1800)
    assert done.returncode == 0, done.stdout[-9000:] + done.stderr[-9000:]
    return json.loads(done.stdout.rpartition("\nRESULT ")[2].splitlines()[0])


def head_of(family, data, folder):
    target = save_target(folder / "target", family, **FAMILIES[family] | SIZES | HEADS[family])
    add_tensors(target, scrambled_head(AutoConfig.from_pretrained(target)))
    settings = ["draft=mtp", *IN_FP32, f"target.name={target}", f"data.train={data}", f"output_dir={folder / 'run'}"]
    return api.load_config(settings), train(*settings).draft


@pytest.mark.parametrize("runner", DRAFTS)
def test_a_swap_gives_the_new_proposals_and_a_failed_one_leaves_them(runner, plain_settings, tiny_data, tmp_path):
    target, drafts = save_target(tmp_path / "target", **SIZES), []
    for number, own in enumerate(DRAFTS[runner]):
        settings = [*plain_settings, *IN_FP32, f"target.name={target}", *own, f"output_dir={tmp_path / str(number)}"]
        train(*settings)
        config = api.load_config(settings)
        drafts.append((config, export_scrambled(config, tmp_path / f"scrambled{number}")))
    drafts += [head_of(family, tiny_data[0], tmp_path / family) for family in HEADS if runner == "V1"]

    results = swapped_by_vllm([job_for(*pair) for pair in drafts])
    for (config, draft), result in zip(drafts, results, strict=True):
        texts, proposals = map(list, zip(*result["proposals"], strict=True))
        assert len(set(map(tuple, proposals))) > 6
        assert proposals == our_proposals(config, draft, texts), draft
