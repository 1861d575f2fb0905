"""The torch path of the target's pass: its attention, its memory, and the choice of mode at loading."""

import math
import random
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from megatron_ext.errors import UserError
from megatron_ext.target import attention
from megatron_ext.target.decoding import Sampling
from megatron_ext.target.loading import random_target
from megatron_ext.target.model import Mode, packing_limit
from megatron_ext.target.modes import pass_error
from tests.support.answers import complete
from tests.support.drafts import relative_error
from tests.support.targets import SIZES, load_target, save_target

SHALLOW = {"num_hidden_layers": 2}


class Largest(TorchDispatchMode):
    """The most bytes behind any op's result."""

    size = 0

    def __torch_dispatch__(self, op, _, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        sizes = [leaf.untyped_storage().nbytes() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        self.size = max([self.size, *sizes])
        return result


@pytest.mark.parametrize("family", ["mistral", "gemma2", "gpt_oss", "llama4_text"])
def test_any_packing_and_any_block_size_give_the_models_own_states(tmp_path, monkeypatch, family):
    target = load_target(save_target(tmp_path, family, num_hidden_layers=4), [])
    plain = AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager").model.requires_grad_(False)
    generator = random.Random(0)
    for _ in range(8):
        monkeypatch.setattr(attention, "_MOST_ROWS", generator.choice([1, 4, 7, 512]))
        lengths = [generator.choice([1, 2, 5, 6, 7, 12, 13, 30]) for _ in range(generator.randint(1, 4))]
        tokens = torch.randint(256, (sum(lengths),))
        expected = torch.cat([plain(part[None]).last_hidden_state[0] for part in tokens.split(lengths)])
        assert relative_error(target.read_packed(tokens, lengths).final, expected) < 1e-4


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss", "mistral"])
def test_no_tensor_grows_as_length_squared_in_reading_or_decoding(tmp_path, monkeypatch, family):
    monkeypatch.setattr(attention, "scores_per_block", lambda _: 1 << 17)
    target, length = load_target(save_target(tmp_path, family, **SHALLOW), [1]), 1536
    tokens = torch.randint(256, (length,))
    with Largest() as largest:
        target.read_packed(tokens, [length - 9, 9])
        target.run(tokens[None])
        complete(target, [tokens[: length // 2].tolist(), [1, 2]], Sampling(2, set()), [0, 1])
    assert largest.size < length**2  # Less than a mask of booleans.
    with Largest() as largest:
        target.mode = Mode()
        target.read_packed(tokens, [length - 9, 9])
    assert largest.size >= length**2


@pytest.mark.parametrize("kernels", ["torch", "triton"])
@pytest.mark.parametrize("lengths", [[9], [4, 5]])
def test_a_pass_never_waits_for_the_device(kernels, lengths):
    """A meta tensor has no value to wait for."""
    config, meta = AutoConfig.for_model("mistral", **SIZES, sliding_window=3), torch.device("meta")
    target = random_target(config, meta, torch.bfloat16, [1, 2], kernels)
    assert target.read(torch.arange(9, device=meta), lengths).aux_hidden_states.shape == (9, 64)


def test_the_log_says_how_the_target_is_read(tmp_path, log):
    target = load_target(save_target(tmp_path, **SHALLOW), [])
    assert "reads one conversation at a time, with our torch attention and nothing fused. Its error" in log.text
    assert target.model.config._attn_implementation == "sdpa"
    assert load_target(tmp_path, [], attention="eager").mode.attention is None


def test_a_wrong_attention_is_noticed_and_the_models_own_is_kept(tmp_path, monkeypatch, log):
    right = load_target(save_target(tmp_path, "gemma2", **SHALLOW), [])
    error, tolerance = pass_error(right)
    assert error < tolerance
    through_scores = attention._through_scores
    monkeypatch.setattr(attention, "_through_scores", lambda *args: through_scores(*args[:5], None, None))
    assert pass_error(right)[0] > tolerance
    assert load_target(tmp_path, []).mode.attention is None
    assert "keeps its own attention (ours is" in log.text


def test_a_model_with_attention_of_its_own_kind_still_reads(tmp_path, log):
    target = load_target(save_target(tmp_path, "bloom", **SHALLOW), [])
    assert "(bloom) keeps its own attention" in log.text
    tokens = torch.arange(9)
    expected = target.model(tokens[None, 4:]).logits[0]
    assert relative_error(target.head.logits(target.read(tokens, [4, 5]).final[4:]), expected) < 1e-5


def test_flash_attention_is_told_where_the_conversations_end(tmp_path, monkeypatch):
    target, told = load_target(save_target(tmp_path, **SHALLOW), [], attention="sdpa"), []

    def flash(_, query, *__, **options):
        told.append([options["cu_seq_lens_q"].tolist(), options["cu_seq_lens_k"].tolist(), options["max_length_k"]])
        return query.transpose(1, 2), None

    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, "flash_attention_2", flash)  # It needs a GPU.
    target.model.config._attn_implementation = "flash_attention_2"
    target.read_packed(torch.arange(9), [2, 7])
    assert told == [[[0, 2, 9], [0, 2, 9], 7]] * 2


LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [5.0] * 4}


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"rope_parameters": {**LONGROPE, "original_max_position_embeddings": 20, "factor": 25.6}}),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}, "max_position_embeddings": 20}),
        ("llama4_text", {"floor_scale": 21, "num_hidden_layers": 4}),
    ],
)
def test_conversations_are_not_packed_where_that_would_change_their_states(tmp_path, family, changes):
    target = load_target(save_target(tmp_path, family, **{**SHALLOW, **changes}), [])
    target.mode = replace(target.mode, packed_tokens=packing_limit(target.decoder.config))
    assert target.mode.packed_tokens == 20
    assert pass_error(target, [8, 12])[0] < 1e-5
    lengths = [15, 15, 15, 25]
    assert pass_error(target, lengths)[0] < 1e-5
    target.mode = replace(target.mode, packed_tokens=math.inf)
    assert pass_error(target, lengths)[0] > 1e-3


def test_states_that_are_not_finite_are_refused(tmp_path):
    path = save_target(tmp_path, **SHALLOW) / "model.safetensors"
    weights = {name: weight.clone() for name, weight in load_file(path).items()}
    weights["model.layers.1.mlp.down_proj.weight"] *= 5e4
    save_file(weights, path)
    load_target(tmp_path, [])
    with pytest.raises(UserError, match=r"not finite in torch\.float16.*target\.dtype=bfloat16"):
        load_target(tmp_path, [], dtype="float16")
