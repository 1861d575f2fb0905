"""vLLM as the judge of an MTP head, and as the source of its states. VLLM_PYTHON is its Python."""

import itertools
import os

import pytest
import torch
from transformers import AutoConfig

from megatron_ext import api
from megatron_ext.evaluation.intervals import paired_difference
from megatron_ext.evaluation.prompts import prompt_of
from megatron_ext.run.drafts import load_draft
from megatron_ext.run.session import open_session
from tests.support.mtp import FAMILIES, add_tensors, save_target_with_head, scrambled_head
from tests.support.mtp_maker import bundled_chats, save_trained_target
from tests.support.proposals import cards_options, our_proposals, prompts_of, replayed_proposal, served_by_vllm
from tests.support.runs import column, train
from tests.support.targets import save_target, write_lines
from tests.support.vision import answering, conversation, save_vision_target, varied_chats

pytestmark = pytest.mark.serving
TUNING = ["draft=mtp", "target.dtype=float32", "precision=fp32", "data.held_out=0", "log.tensorboard=false"]
SIZES = {"hidden_size": 128, "vocab_size": 320, "initializer_range": 0.1}
# vLLM's linear attention needs bf16 on a CPU, where near ties flip. A head is the same beside any of a target's layers.
IN_FP32 = {"layer_types": ["full_attention"] * 2}
CHANGES = {
    "qwen3_5_text": IN_FP32,
    "qwen3_5_moe_text": IN_FP32,
    "qwen3_next": IN_FP32,
    "deepseek_v3": {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "v_head_dim": 32},  # Its CPU kernel's only sizes.
    "glm4_moe": {"num_nextn_predict_layers": 0},
}


def test_vllms_proposals_are_ours_for_each_family(tiny_data, tmp_path):
    """The head is another model's, so vLLM must read the export. GLM's target has lost its own."""
    jobs, configs = [], []
    for family, changes in CHANGES.items():
        target, base = tmp_path / family / "target", tmp_path / family / "base"
        for folder in (target, base):
            save_target(folder, family, **FAMILIES[family] | SIZES | changes)
        for seed, folder in enumerate([base] if family == "glm4_moe" else [base, target]):
            add_tensors(folder, scrambled_head(AutoConfig.from_pretrained(folder), seed))
        settings = [*TUNING, f"target.name={target}", f"draft.path={base}", f"data.train={tiny_data[0]}"]
        settings += ["train.max_steps=1", f"output_dir={tmp_path / family / 'run'}"]
        draft, prompts = train(*settings).draft, [torch.randint(250, (size,)).tolist() for size in (1, 9, 70)]
        job = {"target": str(target), "draft": str(draft), "method": "mtp", "options": cards_options(draft)}
        jobs.append(job | {"prompts": prompts, "num_draft_tokens": 3, "max_new_tokens": 16})
        configs.append(api.load_config(settings))

    for family, job, config, result in zip(CHANGES, jobs, configs, served_by_vllm(jobs), strict=True):
        texts, proposals = map(list, zip(*result["proposals"], strict=True))
        print(f"{family}: {len(proposals)} proposals")
        assert len({tuple(proposal) for proposal in proposals}) > 20
        # Unlike 0.36 and SGLang, vLLM 0.32 feeds GLM's later steps the state before the head's norm.
        same = slice(1 if family == "glm4_moe" else None)
        ours = our_proposals(config, job["draft"], texts)
        assert [proposal[same] for proposal in proposals] == [proposal[same] for proposal in ours], family


def rounds_of(served):
    """For each prompt, how many guesses stood in each round that its answer shows whole."""
    lengths = [[] for _ in served["prompts"]]
    for (text, _), prompt in zip(served["proposals"], served["asked"], strict=True):
        lengths[prompt].append(len(text))
    return [[after - before - 1 for before, after in itertools.pairwise(own)] for own in lengths]


def test_a_tuned_head_beats_the_shipped_one_in_vllm(tmp_path):
    """The maker's text is the bundled answers. The tuning's is the target's own, and neither had the last prompts."""
    chats, target = bundled_chats(), tmp_path / "target"
    save_trained_target(target, chats[:-48], steps=400)
    asked, unseen = (
        write_lines(tmp_path / f"{name}.jsonl", [{"messages": chat[:1]} for chat in part])
        for name, part in {"asked": chats[:-48], "unseen": chats[-48:]}.items()
    )
    settings = [*TUNING, f"target.name={target}", f"output_dir={tmp_path / 'run'}", "train.epochs=2"]
    settings += [
        f"generate.prompts={asked}",
        "generate.max_new_tokens=48",
        f"data.eval={unseen}",
        "eval.max_new_tokens=48",
    ]
    result = train(*settings)

    job = {"target": str(target), "method": "mtp", "num_draft_tokens": 3, "max_new_tokens": 48}
    job["prompts"] = prompts_of(api.load_config(settings))
    tuned, shipped = served_by_vllm([job | {"draft": str(result.draft)}, job | {"draft": None}])
    gain = paired_difference(rounds_of(tuned), rounds_of(shipped))
    print(f"In vLLM, shipped: {shipped['acceptance_length']:.3f}, tuned: {tuned['acceptance_length']:.3f}, {gain}")
    assert gain["verdict"] == "better"
    assert shipped["acceptance_length"] > 1.5
    assert tuned["answers"] == shipped["answers"]
    assert result.evaluation["acceptance_length"] == pytest.approx(tuned["acceptance_length"], rel=0.01)
    assert result.evaluation["baseline"]["acceptance_length"] == pytest.approx(shipped["acceptance_length"], rel=0.01)


def test_states_from_vllm_give_the_losses_of_transformers(tiny_data, tmp_path, monkeypatch, log):
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", "1")
    target = save_target_with_head(tmp_path / "target", "qwen3_5_text", **SIZES, **IN_FP32)
    settings = [*TUNING, f"target.name={target}", f"data.train={tiny_data[0]}", "train.max_steps=3", "log.every=1"]
    settings += ["features.cache=always"]
    train(*settings, f"engine.python={os.environ['VLLM_PYTHON']}", f"output_dir={tmp_path / 'vllm'}")
    assert "Loading the layers" not in log.text
    train(*settings, f"output_dir={tmp_path / 'own'}")
    for key in ("loss", "grad_norm"):
        assert column(tmp_path / "vllm", key) == pytest.approx(column(tmp_path / "own", key), rel=1e-4)


def test_a_head_reads_an_images_embeddings_as_in_vllms_default_runner(tmp_path):
    """Qwen3.5's published models have this form. The export's folder has their config, and none of their processor."""
    target = save_vision_target(tmp_path / "target", "qwen3_5", num_hidden_layers=2, mtp_num_hidden_layers=1, **IN_FP32)
    add_tensors(target, scrambled_head(AutoConfig.from_pretrained(target).get_text_config()))
    chats = varied_chats()[:4]
    records = [{"messages": [*chat, answering("a fish")]} for chat in chats]
    settings = [*TUNING, f"target.name={target}", f"data.train={write_lines(tmp_path / 'chats.jsonl', records)}"]
    settings += [f"output_dir={tmp_path / 'run'}", "train.max_steps=1", "optimizer.lr=1e-2"]
    draft = str(train(*settings).draft)
    options = {"skip_mm_profiling": True, "limit_mm_per_prompt": {"image": 3, "video": 0}}
    job = {"target": str(target), "draft": draft, "method": "mtp", "runner": "V2", "options": options}
    (served,) = served_by_vllm([job | {"chats": chats, "num_draft_tokens": 3, "max_new_tokens": 4}])

    ours, with_placeholders = [], []
    with open_session(api.load_config(settings)) as session:
        head, frozen = load_draft(session, draft), session.embedding_and_head
        reader = session.backend.reader.target(head.spec.taps, has_images=True)
        for (text, _), number in zip(served["proposals"], served["asked"], strict=True):
            images = prompt_of(session.chat, conversation(records[number]), last=True).images
            taps = reader.read(torch.tensor(text), [len(text)], [images]).aux_hidden_states
            ours.append(replayed_proposal(head, frozen, text, taps))
            taps[:, : head.spec.hidden_size] = frozen.embedding[text]
            with_placeholders.append(replayed_proposal(head, frozen, text, taps))
    print(f"With images: {len(ours)} proposals")
    assert [proposal for _, proposal in served["proposals"]] == ours != with_placeholders
