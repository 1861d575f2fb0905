"""The target's packed and fused pass, against transformers' own."""

import math
from collections import Counter

import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.models.llama import modeling_llama

from megatron_ext.errors import UserError
from megatron_ext.target import attention, linear_attention
from megatron_ext.target.decoding import Sampling
from megatron_ext.target.modes import pass_error
from tests.support.answers import complete
from tests.support.drafts import relative_error
from tests.support.targets import LINEAR_ATTENTION, load_target, save_target

# Cohere has layer norms and interleaved RoPE, Gemma GELU, and Llama 4 complex RoPE.
FUSED = {
    "llama": {"norm": 3, "SwiGLU": 1, "RoPE": 1},
    "phi3": {"norm": 3, "SwiGLU": 1, "RoPE": 1},
    "qwen3": {"norm": 5, "SwiGLU": 1, "RoPE": 1},
    "gemma2": {"norm": 5, "RoPE": 1},
    "gpt_oss": {"norm": 3, "RoPE": 1, "experts": 1},
    "qwen3_moe": {"norm": 5, "RoPE": 1, "experts": 1},
    "cohere": {"SwiGLU": 1},
    "llama4_text": {"norm": 3, "SwiGLU": 1},
}


def fused_target(folder, device, family="llama", dtype="float32"):
    return load_target(save_target(folder, family, num_hidden_layers=1), [0], 1, "triton", device, dtype=dtype)


def fused_kinds(target):
    return Counter(fusion.kind for fusion in target.mode.fusions)


@pytest.mark.parametrize("family", FUSED)
def test_a_packed_and_fused_pass_gives_the_models_own_states(tmp_path, device, family):
    target = fused_target(tmp_path, device, family)
    assert (target.mode.attention, fused_kinds(target)) == ("triton", FUSED[family])
    tokens, lengths = torch.randint(256, (40,)), [17, 2, 21]
    assert target.mode.packed_tokens > len(tokens)
    plain = AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager").requires_grad_(False)
    outputs = [plain(part[None], output_hidden_states=True) for part in tokens.split(lengths)]
    states = target.read(tokens.to(device), lengths)
    assert (
        relative_error(states.aux_hidden_states.cpu(), torch.cat([output.hidden_states[0][0] for output in outputs]))
        < 1e-4
    )
    assert relative_error(target.head.logits(states.final).cpu(), torch.cat([o.logits[0] for o in outputs])) < 1e-4


def test_experts_with_biases_and_a_clamp_take_the_fused_activation(tmp_path, device):
    target = fused_target(tmp_path, device, "gpt_oss")
    (fusion,) = [fusion for fusion in target.mode.fusions if fusion.kind == "experts"]
    assert fusion.function.args[1].__name__ == "_clamped_swiglu"
    for bias in (fusion.owner.gate_up_proj_bias, fusion.owner.down_proj_bias):
        bias.normal_()
    states, weights = 20 * torch.randn(9, 32, device=device), torch.rand(9, 2, device=device)
    chosen = torch.tensor([[3, 0], [0, 3], [1, 3]] * 3, device=device)  # No token chooses expert 2.
    assert relative_error(fusion.function(states, chosen, weights), fusion.owner(states, chosen, weights)) < 1e-5


def hybrid_target(folder, device):
    save_target(folder, "qwen3_5_text", num_hidden_layers=2, **LINEAR_ATTENTION)
    return load_target(folder, [1], 1, "triton", device, dtype="float32" if device.type == "cpu" else "bfloat16")


def test_a_hybrid_reads_packed_conversations_through_flash_linear_attention(tmp_path, device, log):
    target = hybrid_target(tmp_path, device)
    assert (target.mode.uses_fla, target.mode.packed_tokens, fused_kinds(target)["gated norm"]) == (True, math.inf, 1)
    assert "flash-linear-attention" in log.text
    error, tolerance = pass_error(target, [2, 67, 1, 3])
    assert 0 < error < tolerance / 2


def test_a_hybrid_whose_library_fails_still_reads_packed_conversations(tmp_path, device, monkeypatch, log):
    monkeypatch.setattr(linear_attention, "_from_fla", lambda *_: __import__("no_such_library"))
    target = hybrid_target(tmp_path, device)
    assert (target.mode.uses_fla, target.mode.packed_tokens) == (False, math.inf)
    assert "flash-linear-attention failed with ModuleNotFoundError" in log.text


def test_fused_decoding_gives_the_same_text_and_leaves_transformers_as_it_was(tmp_path, device):
    own_rope, prompts = modeling_llama.apply_rotary_pos_emb, [[3, 1, 4, 1, 5, 9, 2], [6, 5]]
    found = complete(fused_target(tmp_path, device), prompts, Sampling(3, set()), [0, 1])
    assert modeling_llama.apply_rotary_pos_emb is own_rope
    assert found == complete(load_target(tmp_path, []), prompts, Sampling(3, set()), [0, 1])


def test_bf16_rounding_fails_no_check(tmp_path, device):
    target = fused_target(tmp_path, device, dtype="bfloat16")
    assert (target.mode.packed_tokens, fused_kinds(target)) == (math.inf, FUSED["llama"])
    error, tolerance = pass_error(target, [9, 30])
    assert 0 < error < tolerance / 2


def test_an_mlp_with_a_clamp_that_ordinary_inputs_miss_is_not_fused(tmp_path, device, monkeypatch):
    def clamped(self, states):
        return self.down_proj(self.act_fn(self.gate_proj(states).clamp(max=7)) * self.up_proj(states))

    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", clamped)
    assert fused_kinds(fused_target(tmp_path, device)) == {"norm": 3, "RoPE": 1}


def test_a_wrong_kernel_stops_the_loading(tmp_path, device, monkeypatch):
    right = attention.attend_forward
    monkeypatch.setattr(attention, "attend_forward", lambda *args: right(*args[:3], scale=1.0))
    with pytest.raises(UserError, match=r"away from its own plain pass.*draft\.kernels=torch"):
        fused_target(tmp_path, device)
    assert load_target(tmp_path, [0], 1, "auto", device).mode.attention == "torch"
