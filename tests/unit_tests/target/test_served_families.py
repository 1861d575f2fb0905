"""Families with oddities, each shrunk from its default config so that they stay."""

import json

import pytest
import torch
import transformers
from transformers import AutoConfig
from transformers.models.qwen3_next import modeling_qwen3_next

from megatron_ext.errors import UserError
from megatron_ext.target.decoding import Sampling, choose_decoding
from tests.support.answers import complete
from tests.support.drafts import relative_error
from tests.support.runs import column, train
from tests.support.speculation import answer_length
from tests.support.targets import SIZES, byte_tokenizer, load_target, save_target

TEXT = {**SIZES, "num_hidden_layers": 4, "head_dim": 16, "eos_token_id": None}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_VISION = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 32}
MROPE = {"rope_type": "default", "rope_theta": 5e5, "mrope_section": [4, 2, 2], "mrope_interleaved": True}
LINEAR = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
LATENT = {"kv_lora_rank": 16, "q_lora_rank": 24, "qk_rope_head_dim": 16, "qk_nope_head_dim": 8, "v_head_dim": 8}
LATENT |= {"num_key_value_heads": 4, "n_routed_experts": 4}
FAMILIES = {
    "glm_moe_dsa": {
        **TEXT,
        **LATENT,
        **EXPERTS,
        "n_group": 1,
        "topk_group": 1,
        "index_topk": 8,
        "index_head_dim": 32,
        "index_n_heads": 16,
    },
    "longcat_flash": {
        **TEXT,
        **LATENT,
        "num_hidden_layers": 8,
        "num_layers": 4,
        "ffn_hidden_size": 48,
        "expert_ffn_hidden_size": 16,
        "zero_expert_num": 2,
        "moe_topk": 2,
    },
    "qwen3_5": {"text_config": {**TEXT, **LINEAR}, "vision_config": QWEN_VISION},
    "qwen3_next": {**TEXT, **LINEAR, **EXPERTS, "num_experts": 4, "shared_expert_intermediate_size": 16},
    "nemotron_h": {
        **TEXT,
        **EXPERTS,
        "moe_shared_expert_intermediate_size": 16,
        "mamba_num_heads": 8,
        "mamba_head_dim": 8,
        "ssm_state_size": 8,
        "chunk_size": 8,
    },
    "mistral3": {"text_config": {**TEXT, "model_type": "mistral"}, "vision_config": VISION},
    "qwen3_vl": {
        "text_config": {**TEXT, "rope_parameters": MROPE},
        "vision_config": {**QWEN_VISION, "deepstack_visual_indexes": [0]},
    },
    "gemma4_text": {
        **TEXT,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "global_head_dim": 32,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "num_kv_shared_layers": 2,
        "sliding_window": 6,
        "vocab_size_per_layer_input": 288,
        "hidden_size_per_layer_input": 4,
    },
}


@pytest.fixture(scope="module", params=FAMILIES)
def saved(request, tmp_path_factory):
    """The folder, and the model that was saved there."""
    torch.manual_seed(0)
    folder, config = (
        tmp_path_factory.mktemp(request.param),
        AutoConfig.for_model(request.param, **FAMILIES[request.param]),
    )
    kind = transformers.AutoModelForImageTextToText if config.sub_configs else transformers.AutoModelForCausalLM
    model = kind.from_config(config).eval().requires_grad_(False)
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder, model


def test_reading_and_batched_decoding_give_the_models_own_results(saved):
    folder, model = saved
    target, tokens, lengths = load_target(folder, [2]), torch.randint(256, (20,)), [13, 7]
    assert target.mode.attention == (None if model.config.model_type == "glm_moe_dsa" else "torch")
    outputs = [model(part[None], output_hidden_states=True, use_cache=False) for part in tokens.split(lengths)]
    states = target.read(tokens, lengths)
    assert (
        relative_error(states.aux_hidden_states, torch.cat([output.hidden_states[2][0] for output in outputs])) < 1e-4
    )
    assert relative_error(target.head.logits(states.final), torch.cat([output.logits[0] for output in outputs])) < 1e-4

    prompts = [part.tolist() for part in tokens.split([12, 2, 6])]
    texts = [list(prompt) for prompt in prompts]
    for text in texts * 5:
        text.append(int(model(torch.tensor([text]), use_cache=False).logits[0, -1].argmax()))
    sampling = Sampling(5, {texts[0][-4]})  # The longest row leaves first.
    expected = [text[-5:][: answer_length(sampling, text[-5:])] for text in texts]
    assert complete(target, prompts, sampling, range(3)) == expected
    assert choose_decoding(target, 0).paged == bool(target.mode.attention)


def test_it_generates_trains_and_evaluates(saved, plain_run, tiny_data, tmp_path):
    generation = ["data.train=null", f"generate.prompts={tiny_data[1]}", "generate.max_new_tokens=6"]
    short = ["train.epochs=3", "draft.taps=[1,2,3]", "eval.max_new_tokens=4", "eval.max_prompts=2", "eval.seen=true"]
    result = train(*plain_run, f"target.name={saved[0]}", *generation, f"data.eval={tiny_data[1]}", *short)
    losses = column(tmp_path / "run", "loss")
    assert losses[-1] < losses[0]
    assert result.evaluation["rounds"] > 0
    assert json.loads((result.draft / "config.json").read_text())["head_dim"] == 16


def test_a_hybrid_that_lets_padding_into_its_state_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(modeling_qwen3_next, "create_recurrent_attention_mask", lambda **_: None)
    with pytest.raises(UserError, match="other states in a padded batch"):
        load_target(save_target(tmp_path, "qwen3_next", **FAMILIES["qwen3_next"]), [])
