"""vLLM as the judge of each proposal, for block drafters and deeper EAGLE-3. VLLM_PYTHON is its Python."""

import pytest
import torch
from safetensors.torch import load_file, save

from megatron_ext import api
from megatron_ext.methods import method_of_folder
from tests.support.proposals import WORDS, cards_options, export_scrambled, our_proposals, prompts_of, served_by_vllm
from tests.support.runs import train
from tests.support.targets import greedy_rows, save_target, write_lines

pytestmark = pytest.mark.serving
TRAINED, RANDOM = "train.max_steps=30", "train.max_steps=1"
BLOCK = ["draft.vocab_size=null", "draft.layers=2", "draft.block.markov_rank=16"]
DRAFTS = {  # By vLLM's runner.
    "V1": [
        ["draft=dflash", *BLOCK, TRAINED],
        ["draft=dflash", *BLOCK, "draft.window=12", "draft.vocab_size=200", RANDOM],
        [
            "draft.layers=2",
            "draft.window=12",
            "draft.taps=[1,2,3,5,6]",
            "draft.fc_norm=true",
            "draft.norm_output=true",
            RANDOM,
        ],
        ["draft.taps=[3]", "draft.fc_norm=true", "draft.norm_output=true", RANDOM],
        ["draft=dflash", *BLOCK, "draft.taps=[2,7]", RANDOM],  # 7 is the last layer's output.
    ],
    "V2": [
        ["draft=dspark", *BLOCK, TRAINED],
        ["draft=dspark", *BLOCK, "draft.vocab_size=200", "draft.window=12", RANDOM],
        ["draft=dflash2", *BLOCK, "draft.window=12", "draft.depth=5", RANDOM],  # It is served with a shorter block.
    ],
}


def bring_a_base_models_matrices(draft, target):
    """As a published draft holds them, when the target is a fine-tune of its own."""
    tensors, targets = (load_file(folder / "model.safetensors") for folder in (draft, target))
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        tensors.setdefault(name.removeprefix("model."), targets[name] + 0.1 * torch.randn_like(targets[name]))
    (draft / "model.safetensors").write_bytes(save(tensors, {"format": "pt"}))


def job_for(config, draft):
    places = {"target": config.target.name, "draft": str(draft), "method": method_of_folder(draft).served_as}
    places["options"] = cards_options(draft)
    return places | {"prompts": prompts_of(config), "num_draft_tokens": 3, "max_new_tokens": config.eval.max_new_tokens}


@pytest.mark.parametrize("runner", DRAFTS)
def test_vllms_proposals_and_acceptance_are_ours(runner, plain_settings, tmp_path):
    target = save_target(tmp_path / "target", hidden_size=128, vocab_size=268, initializer_range=0.1)
    data = write_lines(tmp_path / "answers.jsonl", greedy_rows(target, WORDS, 20))
    settings = [*plain_settings, f"target.name={target}", f"data.train={data}", f"data.eval={data}", "eval.every=null"]
    settings += ["target.dtype=float32", "precision=fp32", "optimizer.lr=3e-3", "train.global_batch_size=6"]
    settings += ["eval.seen=true"]
    configs, folders, trained = [], [], {}
    for number, draft in enumerate(DRAFTS[runner]):
        overrides = [*settings, *draft, f"output_dir={tmp_path / str(number)}"]
        overrides += ["eval.max_new_tokens=7"] if RANDOM in draft else []
        result = train(*overrides)
        configs.append(api.load_config(overrides))
        if RANDOM in draft:
            folders.append(export_scrambled(configs[-1], tmp_path / f"scrambled{number}"))
            bring_a_base_models_matrices(folders[-1], target)
        else:
            folders.append(result.draft)
            trained[number] = result.evaluation["acceptance_length"]

    results = served_by_vllm(list(map(job_for, configs, folders)))
    for number, (config, result) in enumerate(zip(configs, results, strict=True)):
        texts, proposals = map(list, zip(*result["proposals"], strict=True))
        print(f"{config.draft.method}: {len(texts)} proposals, acceptance {result['acceptance_length']:.4f}")
        assert len({tuple(proposal) for proposal in proposals}) > 8
        assert result["cache_groups"] == 1
        assert proposals == our_proposals(config, folders[number], texts)
        if number in trained:
            assert result["acceptance_length"] == pytest.approx(trained[number], rel=0.01)
            assert trained[number] > 1.5
