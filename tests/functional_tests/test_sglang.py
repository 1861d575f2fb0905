"""SGLang as the judge of each proposal. It is started by the line on the draft's card."""

from contextlib import closing

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from megatron_ext import api
from tests.support.memorised import generated_rows, letter_by_letter, save_memorising_target, trained_answers
from tests.support.proposals import WORDS, export_scrambled, our_proposals, prompts_of
from tests.support.real_templates import served_prompt, tokenizer_for, user
from tests.support.runs import train
from tests.support.sglang_servers import Launcher
from tests.support.targets import YARN, greedy_rows, save_target, write_lines

pytestmark = pytest.mark.sglang

BLOCK = ["draft.layers=2", "draft.block.markov_rank=16"]
METHODS = {"eagle3": ["draft.vocab_size=200"], "dflash": ["draft=dflash", *BLOCK], "dspark": ["draft=dspark", *BLOCK]}
METHODS["dflash2"] = ["draft=dflash2", *BLOCK]
SHAPES = {
    "eagle3 with one tap": ["draft.taps=[3]", "draft.fc_norm=true", "draft.norm_output=false", "draft.vocab_size=200"],
    "eagle31 with every other key": [
        *("draft.fc_norm=true", "draft.norm_output=true", "draft.layers=3", "draft.taps=[1,2,3,5,6]"),
        *("draft.intermediate_size=40", "draft.vocab_size=null"),
    ],
    "dflash with a window and a head": [
        *("draft=dflash", *BLOCK, "draft.window=12", "draft.taps=[3]"),
        *("draft.freeze_head=false", "draft.block.mask_token_id=5"),
    ],
    "dspark with a window": ["draft=dspark", *BLOCK, "draft.window=12", "draft.intermediate_size=40", "draft.depth=5"],
    "dflash2 with a window": ["draft=dflash2", *BLOCK, "draft.window=12", "draft.depth=5"],
}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
LATENT = {"kv_lora_rank": 16, "q_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16}
DEEPSEEK = {**LATENT, **EXPERTS, "n_routed_experts": 4, "n_group": 1, "topk_group": 1, "num_key_value_heads": 4}
DEEPSEEK |= {"moe_layer_freq": 1, "first_k_dense_replace": 1, "topk_method": "noaux_tc", "scoring_func": "sigmoid"}
DEEPSEEK["rope_parameters"] = YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}  # On a CPU, SGLang has no other for these.
FAMILIES = {
    "mistral": {"sliding_window": None},  # SGLang's own Mistral has none.
    "phi3": {},
    "qwen2": {},
    "qwen3": {},
    "qwen3_moe": {},
    "qwen2_moe": {**EXPERTS, "num_experts": 4, "shared_expert_intermediate_size": 16},
    "glm4_moe": {**EXPERTS, "n_routed_experts": 4, "head_dim": 16},
    "deepseek_v3": DEEPSEEK,
    "glm4_moe_lite": DEEPSEEK,
    "gpt_oss": {},
}


@pytest.fixture(scope="module")
def sglang(tmp_path_factory):
    with closing(Launcher(tmp_path_factory.mktemp("sglang"))) as launcher:
        yield launcher


def settings_for(folder, family="llama", **changes):
    """For a run on a new target's own answers."""
    target = save_target(folder / "target", family, hidden_size=128, initializer_range=0.1, **changes)
    tokenizer = AutoTokenizer.from_pretrained(target)
    tokenizer.add_tokens(["<|MASK|>"], special_tokens=True)  # SGLang holds a draft's mask token against this one.
    tokenizer.save_pretrained(target)
    data = write_lines(folder / "answers.jsonl", greedy_rows(target, WORDS, 20))
    settings = [f"target.name={target}", "target.dtype=float32", "precision=fp32", "parallel.device=cpu"]
    settings += [f"data.train={data}", f"data.eval={data}", "eval.seen=true", "eval.every=null"]
    return [*settings, "train.global_batch_size=6", "log.tensorboard=false"]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return settings_for(tmp_path_factory.mktemp("llama"))


def scrambled(folder, *settings):
    settings = [*settings, f"output_dir={folder / 'run'}", "train.max_steps=1", "eval.max_new_tokens=2"]
    train(*settings, "data.eval=null", "data.held_out=0")  # With no evaluation, the line has the usual chain.
    config = api.load_config(settings)
    return config, export_scrambled(config, folder / "scrambled")


def both_proposals(sglang, config, draft, **options):
    served = sglang.speculate(config.target.name, draft, prompts_of(config), 6, **options)
    ours = our_proposals(config, draft, served.texts, len(served.proposals[0]))
    print(f"{sum(map(list.__eq__, ours, served.proposals))} of {len(ours)} proposals agree")
    assert len({tuple(proposal) for proposal in ours}) > 8
    return served.proposals, ours


@pytest.mark.parametrize("method", METHODS)
def test_it_accepts_as_much_as_evaluate_says(sglang, llama, tmp_path, method):
    settings = [*llama, *METHODS[method], f"output_dir={tmp_path}", "train.max_steps=30", "eval.max_new_tokens=16"]
    settings += ["optimizer=adamw", "optimizer.lr=3e-3", "optimizer.eps=1e-5", "draft.depth=3"]
    result, config = train(*settings), api.load_config(settings)
    served = sglang.speculate(config.target.name, result.draft, prompts_of(config), 16)
    count = len(served.proposals[0])
    expected = result.evaluation["by_chain_length"][count - 1]["acceptance_length"]
    print(f"With {count} draft tokens, evaluate: {expected:.4f}, SGLang: {served.acceptance_length:.4f}")
    assert served.proposals == our_proposals(config, result.draft, served.texts, count)
    assert served.acceptance_length == pytest.approx(expected)
    assert served.acceptance_length > 1.3


@pytest.mark.parametrize("shape", SHAPES)
def test_its_proposals_are_ours_for_every_shape(sglang, llama, tmp_path, shape):
    theirs, ours = both_proposals(sglang, *scrambled(tmp_path, *llama, *SHAPES[shape]))
    assert theirs == ours


@pytest.mark.parametrize("family", FAMILIES)
def test_its_proposals_are_ours_for_every_family(sglang, tmp_path, family):
    theirs, ours = both_proposals(sglang, *scrambled(tmp_path, *settings_for(tmp_path, family, **FAMILIES[family])))
    assert theirs == ours


def test_taps_that_are_fitted_to_its_guess_at_their_numbering(sglang, tmp_path):
    """The default ones are written as layer outputs, and these as layer inputs. 7 is the last layer's output."""
    settings = [*settings_for(tmp_path, "deepseek_v3", **DEEPSEEK), "draft.taps=[3,5,7]"]
    theirs, ours = both_proposals(sglang, *scrambled(tmp_path, *settings))
    assert theirs == ours


def test_a_misnamed_tensor_shows(sglang, llama, tmp_path):
    config, draft = scrambled(tmp_path, *llama, "draft.layers=2")
    tensors = load_file(draft / "model.safetensors")
    tensors["layers.1.misnamed.weight"] = tensors.pop("layers.1.hidden_norm.weight")
    sound = (draft / "model.safetensors").read_bytes()
    save_file(tensors, draft / "misnamed", {"format": "pt"})
    (draft / "misnamed").replace(draft / "model.safetensors")
    served = sglang.speculate(config.target.name, draft, prompts_of(config), 6)
    (draft / "model.safetensors").write_bytes(sound)
    ours = our_proposals(config, draft, served.texts)
    assert sum(map(list.__eq__, ours, served.proposals)) < len(ours) / 2


def test_with_a_window_only_the_triton_back_ends_own_miscount_differs(sglang, llama, tmp_path):
    config, draft = scrambled(tmp_path, *llama, "draft.window=12")
    theirs, ours = both_proposals(sglang, config, draft)
    assert [proposal[0] for proposal in theirs] == [proposal[0] for proposal in ours]
    assert theirs != ours, "SGLang is fixed. Remove its miscount from docs/{serving,testing}.md and this test."
    theirs, ours = both_proposals(sglang, config, draft, mend_window=True)
    assert theirs == ours


def test_that_miscount_seldom_shows_at_a_longer_window(sglang, llama, tmp_path):
    config, draft = scrambled(tmp_path, *llama, "draft.window=256")
    served = sglang.speculate(config.target.name, draft, torch.randint(256, (6, 280)).tolist(), 16)
    agreeing = sum(map(list.__eq__, our_proposals(config, draft, served.texts), served.proposals))
    print(f"{agreeing} of {len(served.texts)} proposals agree")
    assert agreeing > 0.9 * len(served.texts)


def test_generate_trains_on_the_tokens_that_the_server_wrote(sglang, tmp_path):
    asked, answer = {"messages": [user("Is 91 prime?")]}, "<think>\nTry 7.\n</think>\n\nNo.<|im_end|>"
    exchange = served_prompt("qwen3", asked, 1), letter_by_letter(tokenizer_for("qwen3"), answer)
    target = save_memorising_target(tmp_path / "target", "qwen3", [exchange])
    prompts = write_lines(tmp_path / "prompts.jsonl", [asked, {"messages": [user("And 97?")]}])
    settings = [f"target.name={target}", f"generate.prompts={prompts}", "generate.max_new_tokens=20"]
    local, served = ([*settings, f"output_dir={tmp_path / name}"] for name in ("local", "served"))
    generated_rows(*local)
    with sglang.server(["--model-path", str(target)]) as client:
        served.append(f"generate.server={client.base_url}")
        generated_rows(*served)
    (ours, our_manifest), (theirs, their_manifest) = trained_answers(*local), trained_answers(*served)
    assert (ours[0][1], theirs) == (answer, ours)
    assert (our_manifest.fingerprint, their_manifest.notes) == (their_manifest.fingerprint, {})
