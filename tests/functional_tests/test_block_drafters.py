"""DSpark, DFlash and DFlash 2, as a user runs them. test_serving_drafts.py has vLLM judge them."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

from megatron_ext import api
from megatron_ext.block.published import read_draft
from megatron_ext.target.embedding_and_head import EmbeddingAndHead, Head
from tests.support.block_reference import block_states, selector_scores, slot_logits
from tests.support.ranks import on_ranks
from tests.support.runs import ROOT, column, draft_difference, rows, train, train_on_rank
from tests.support.targets import greedy_rows, save_target, write_lines

pytestmark = pytest.mark.slow

STORED = ROOT / "tests" / "stored"


@pytest.fixture
def block(plain_run):
    return [*plain_run, "draft=dspark", "draft.vocab_size=null", "draft.layers=2", "draft.block.markov_rank=8"]


def config_of(draft):
    return json.loads((draft / "config.json").read_text())


@pytest.mark.parametrize("method", ["dspark", "dflash", "dflash2"])
def test_it_learns_resumes_exports_is_evaluated_and_is_fine_tuned(block, method, tmp_path):
    words = ["red", "fish", "sea"]
    target = save_target(tmp_path / "target", "granite", logits_scaling=0.02)  # Sure of each token.
    prompts = write_lines(tmp_path / "prompts.jsonl", [{"prompt": word} for word in words])
    data = write_lines(tmp_path / "answers.jsonl", greedy_rows(target, words, 24))
    settings = [*block, f"draft={method}", f"target.name={target}", f"data.train={data}", f"data.eval={prompts}"]
    settings += ["train.max_steps=100", "log.every=10", "eval.every=100", "draft.block.anchors=16", "eval.seen=true"]
    # The answers were written in fp32. In bf16 this random target leaves them within ten tokens.
    settings += ["target.dtype=float32", "train.deterministic=true"]
    train(*settings, f"output_dir={tmp_path / 'unbroken'}")
    assert train(*settings, "train.exit_after_steps=20").draft is None
    result = train(*settings)
    assert column(tmp_path / "run", "loss") == column(tmp_path / "unbroken", "loss")
    assert draft_difference(tmp_path / "run", tmp_path / "unbroken") == 0
    assert result.evaluation["acceptance_length"] > 2.5
    assert rows(tmp_path / "run")[-1]["eval_acceptance_length"] == pytest.approx(
        result.evaluation["acceptance_length"], abs=0.3
    )

    config, card = config_of(result.draft), (result.draft / "README.md").read_text()
    assert config["block_size"] == (3 if method == "dspark" else 4)
    sizes = {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 8, "selector_top_k": 16}
    inputs = {"mask_token_id": 287, "target_layer_ids": [1, 2, 3, 4]}
    assert config["dflash_config"] == (inputs | sizes if method == "dflash2" else inputs)
    assert not {"lm_head.weight", "embed_tokens.weight", "d2t"} & load_file(result.draft / "model.safetensors").keys()
    assert f'"method": "{method.removesuffix("2")}"' in card

    train(*settings, f"draft.path={result.draft}", f"output_dir={tmp_path / 'tuned'}", "train.max_steps=1")
    assert column(tmp_path / "tuned", "loss")[0] < column(tmp_path / "run", "loss")[0] / 2


def test_any_ranks_layout_and_source_of_features_give_the_same_run(block, tmp_path):
    settings = [*block, "train.global_batch_size=11", "draft.block.anchors=9"]  # The last step leaves a rank empty.
    train(*settings, "features.cache=never")
    on_ranks(2, train_on_rank, [*settings, "parallel=fsdp", "features.cache=always", f"output_dir={tmp_path / 'two'}"])
    assert column(tmp_path / "two", "grad_norm") == pytest.approx(column(tmp_path / "run", "grad_norm"), rel=1e-5)
    assert draft_difference(tmp_path / "two", tmp_path / "run") < 1e-4


def test_a_pruned_vocabulary_says_that_it_is_for_vllm_only(block, log):
    draft = train(*block, "draft.vocab_size=100", "train.max_steps=1").draft
    tensors = load_file(draft / "model.safetensors")
    assert [len(tensors[name]) for name in ("lm_head.weight", "d2t", "markov_head.markov_w2.weight")] == [100] * 3
    assert "for vLLM only" in log.text
    assert "for vLLM only" in (draft / "README.md").read_text()


def test_the_mask_token_is_the_keys_or_else_the_tokenizers(block, tiny_target, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(tiny_target)
    tokenizer.add_tokens(["<|MASK|>"], special_tokens=True)
    tokenizer.save_pretrained(shutil.copytree(tiny_target, tmp_path / "target"))
    settings = [*block, f"target.name={tmp_path / 'target'}", "train.max_steps=1"]
    assert config_of(train(*settings).draft)["mask_token_id"] == len(tokenizer) - 1
    chosen = train(*settings, "draft.block.mask_token_id=5", f"output_dir={tmp_path / 'chosen'}")
    assert config_of(chosen.draft)["mask_token_id"] == 5


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("draft.block.mask_token_id=288", "mask_token_id=288 must be below"),
        ("draft.window=4", "window of 4 is too short for draft.depth=3"),
        ("draft.taps=[1,8]", "reach past the 7 layers"),
        ("draft.layers=129", "at most 128"),
    ],
)
def test_a_shape_that_cannot_be_served_is_refused(block, setting, cause):
    with pytest.raises(api.UserError, match=cause):
        train(*block, setting)


def test_dflash2_is_refused_a_pruned_vocabulary(block):
    with pytest.raises(api.UserError, match="serve DFlash 2 only with the target's whole vocabulary"):
        train(*block, "draft=dflash2", "draft.vocab_size=100")


@pytest.mark.parametrize("method", ["dspark", "dflash2"])
def test_the_dry_run_counts_its_weights(block, method, log):
    train(*block, f"draft={method}", "dry_run=true")
    tensors = load_file(train(*block, f"draft={method}", "train.max_steps=1").draft / "model.safetensors")
    assert f"draft {sum(tensor.numel() for tensor in tensors.values()):,}" in log.text


@pytest.mark.parametrize("name", ["nemo-automodel-dspark", "speculators-dspark", "speculators-dflash"])
def test_a_peers_draft_gives_that_peers_logits(name, tmp_path, log):
    stored = load_file(STORED / "peers" / name / "expected.safetensors")
    embedding, head, tokens, taps = (stored[key] for key in ("embedding", "head", "tokens", "taps"))
    draft, anchor = read_draft(STORED / "peers" / name, embedding, head), int(stored["anchor"])
    assert ("vLLM makes every layer" in log.text) == bool(draft.spec.causal_layers) == (name == "speculators-dflash")
    if draft.spec.causal_layers:
        folder = shutil.copytree(STORED / "peers" / name, tmp_path / "mended")
        (folder / "config.json").write_text(json.dumps(config_of(folder) | {"sliding_window_non_causal": True}))
        draft = read_draft(folder, embedding, head)
    assert (draft.spec.taps, draft.spec.depth) == ([2, 4, 5], 3)
    states = block_states(draft.spec, draft.state_dict(), embedding, tokens, taps, anchor, 3)
    found = [slot_logits(draft.state_dict(), head, *pair) for pair in zip(states, tokens[anchor:], strict=False)]
    torch.testing.assert_close(torch.stack(found), stored["logits"], rtol=1e-4, atol=1e-4)
    (guesses,) = draft.guess_at(
        EmbeddingAndHead(embedding, Head(head)), tokens.numpy(), taps, stored["anchor"].numpy() - 1, [3]
    )
    assert guesses[0, 0] == stored["vocabulary"][stored["logits"][0].argmax()]


def test_speculators_dflash2_gives_its_logits_and_its_choices():
    folder = STORED / "peers" / "speculators-dflash2"
    stored = load_file(folder / "expected.safetensors")
    embedding, head, tokens, taps = (stored[key] for key in ("embedding", "head", "tokens", "taps"))
    draft, anchor = read_draft(folder, embedding, head), int(stored["anchor"])
    weights = draft.state_dict()
    states = block_states(draft.spec, weights, embedding, tokens, taps, anchor, 3)
    found = [selector_scores(weights, head @ state, state, tokens[anchor + j]) for j, state in enumerate(states)]
    torch.testing.assert_close(torch.stack(found), stored["logits"], rtol=1e-4, atol=1e-4)
    frozen = EmbeddingAndHead(embedding, Head(head))
    (guesses,) = draft.guess_at(frozen, tokens.numpy(), taps, stored["anchor"].numpy() - 1, [3])
    assert guesses[0].tolist() == stored["choices"].tolist()


@pytest.mark.parametrize("name", ["v1_dspark", "v2_dflash2"])
def test_a_stored_run_and_its_draft_still_open(name, tmp_path):
    first, run = STORED / "v1", shutil.copytree(STORED / name, tmp_path / "run")
    stored = json.loads((run / "settings.json").read_text())
    settings = [*stored["overrides"], f"target.name={first / 'target'}", f"data.train={first / 'train.jsonl'}"]
    api.export(api.load_config([*settings, f"output_dir={run}"]))
    assert draft_difference(run, STORED / name) == 0
    train(*settings, f"output_dir={run}")
    assert column(run, "loss") == pytest.approx(stored["losses"], rel=1e-4)
    assert train(*settings, f"output_dir={tmp_path}", f"draft.path={STORED / name / 'draft'}").draft
