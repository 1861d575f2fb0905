"""Accounts for every key of a published draft's `config.json`: it is read, it changes nothing, or it is refused.

The tables follow the draft models of vLLM 0.32 and SGLang 1.0.1.
"""

import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from megatron_ext.errors import require
from megatron_ext.publishing.folders import VERSION_KEY, reading_config
from megatron_ext.publishing.layer_config import FULL, SLIDING, layers_of


def key_names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_SECTIONS = key_names("transformer_layer_config eagle_config dflash_config rope_parameters rope_scaling")
_READ_FOR_EVERY_METHOD = {VERSION_KEY} | key_names(
    """architectures speculators_model_type model_type num_hidden_layers hidden_size intermediate_size hidden_act
    num_attention_heads num_key_value_heads head_dim rms_norm_eps max_position_embeddings rope_theta vocab_size
    draft_vocab_size layer_types sliding_window use_sliding_window max_window_layers"""
)
_READ_IN_ROPE = key_names(
    """rope_type type factor original_max_position_embeddings low_freq_factor high_freq_factor beta_fast beta_slow
    mscale mscale_all_dim attention_factor truncate"""
)
_HARMLESS = key_names(
    # These keys say where the draft is from, and how it was stored and trained.
    """_name_or_path _attn_implementation_autoset auto_map transformers_version speculators_version speculators_config
    dtype torch_dtype target_model_type num_target_layers tie_word_embeddings initializer_range attention_dropout
    pretraining_tp embed_requires_grad num_anchors max_anchors confidence_head_alpha loss_decay_gamma """
    # transformers writes these for any model. The last are the target's special tokens.
    """use_cache return_dict output_attentions output_hidden_states chunk_size_feed_forward id2label label2id
    is_encoder_decoder is_decoder add_cross_attention tie_encoder_decoder torchscript use_bfloat16 tf_legacy_loss
    pruned_heads max_length min_length do_sample early_stopping num_beams num_beam_groups diversity_penalty temperature
    top_k top_p typical_p repetition_penalty length_penalty no_repeat_ngram_size encoder_no_repeat_ngram_size
    num_return_sequences output_scores return_dict_in_generate remove_invalid_values bos_token_id eos_token_id
    pad_token_id mask_token image_token_id video_token_id vision_token_id vision_start_token_id vision_end_token_id """
    # These are copied from a MoE target. A draft that really had experts would be refused for its tensors.
    """num_experts num_local_experts num_experts_per_tok moe_intermediate_size decoder_sparse_step mlp_only_layers
    norm_topk_prob output_router_logits router_aux_loss_coef """
    # These are checked against the tensors.
    """target_hidden_size num_aux_hidden_states has_lm_head """
    # On text, M-RoPE equals RoPE. The last two describe ModelOpt's extra layers and heads as engines build them.
    """mrope_section mrope_interleaved next_layer_regular parallel_draft_heads_num_layers"""
)
_ONE_VALUE: dict[str, Any] = {
    **dict.fromkeys(key_names("partial_rotary_factor logit_scale parallel_draft_step"), 1),
    **dict.fromkeys(key_names("input_embedding_scale output_multiplier"), 1),
    "final_logit_softcapping": 0,
    **dict.fromkeys(key_names("use_aux_hidden_state is_causal is_neox_style rope_is_neox_style"), True),
    **dict.fromkeys(key_names("use_input_layernorm_in_first_layer use_last_layernorm"), True),
    **dict.fromkeys(key_names("bias attention_bias qkv_bias mlp_bias use_mtp_layernorm parallel_drafting"), False),
    **dict.fromkeys(key_names("attention_sink_bias add_swa_attention_sink_bias"), False),
    "attention_mode": "gqa",
    "projector_type": "dspark",
}
"""The keys that change the computation, each with the only value that our drafts support."""


def require_known_keys(folder: Path, read: Collection[str]) -> None:
    """Refuses a config with a key that we can't account for.

    A null key counts as unset. `read` lists the keys that the draft's method reads, beyond its layers' shape.
    """
    with reading_config(folder, "draft") as config:
        refused = [*_unaccounted(config, {*_READ_FOR_EVERY_METHOD, *_HARMLESS, *read}), *_unknown_layers(config)]
    require(
        not refused,
        f"{folder / 'config.json'} has {', '.join(refused)}, which the drafts here don't, so an engine may compute "
        "another model than would be trained or evaluated. Train a new draft or, if such a key changes nothing in your "
        "engine, remove it from a copy of the folder.",
    )


def _unaccounted(section: dict[str, Any], known: set[str], prefix: str = "") -> Iterator[str]:
    for key, value in section.items():
        if value is None or key in known or value == _ONE_VALUE.get(key):
            continue
        if key in _SECTIONS:
            yield from _unaccounted(value, known | _READ_IN_ROPE if "rope" in key else known, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}={json.dumps(value):.40}"


def _unknown_layers(config: dict[str, Any]) -> Iterator[str]:
    layer = layers_of(config)
    kinds, count = layer.get("layer_types") or [], layer.get("num_hidden_layers", 1)
    yield from (f"{kind} in layer_types" for kind in sorted(set(kinds) - {FULL, SLIDING}))
    # transformers derives layer_types from these keys for a Qwen config, but for no other.
    if not kinds and layer.get("use_sliding_window") and layer.get("max_window_layers", count) < count:
        yield "use_sliding_window with no layer_types"
