"""The values that a stored run began with, so that a default or a rule can change without breaking it."""

from typing import Any

from megatron_ext.config import DEVICE_KEYS, OPEN_KEYS, Config

_LENGTH = ("train.epochs", "train.max_steps")
_SPEC_KEYS = ("layers", "window", "intermediate_size", "fc_norm", "norm_output")
STORED_KEYS = [key for key in OPEN_KEYS if key not in ("output_dir", *_LENGTH, *DEVICE_KEYS)]
_FORMER_DEFAULTS: dict[str, Any] = {
    **{"data.max_length": 4096, "data.held_out": 0.0, "data.on_bad_record": "stop"},
    **{"draft.loss": "cross_entropy", "draft.depth_decay": 0.8, "draft.attention_init": "random"},
    **dict.fromkeys(["draft.fc_norm", "draft.norm_output", "draft.freeze_head"], False),
    **dict.fromkeys(["draft.chain_top_k", "draft.loss_vocab_size", "draft.depth", "optimizer.head_lr"]),
    **dict.fromkeys(["draft.vocab_size", "draft.intermediate_size", "draft.layers", "draft.window"]),
    **{"optimizer.name": "adamw", "optimizer.lr": 1e-4, "optimizer.schedule": "cosine"},
    **{"optimizer.warmup_fraction": 0.015, "optimizer.min_lr_ratio": 0.1},
    **{"optimizer.muon_momentum": 0.95, "optimizer.muon_steps": 5, "optimizer.muon_balance": 0.0},
    **{"train.global_batch_size": 32, "eval.max_prompts": 256, "eval.max_new_tokens": 128},
}
"""The values that a run had if it is so old that it recorded no value for the key."""


def with_stored_values(config: Config, settings: dict[str, Any], spec: dict[str, Any]) -> Config:
    """Fills the open keys from a resumed run's recorded `settings` and from its draft's `spec`."""
    values = {key: settings.get(key, _FORMER_DEFAULTS[key]) for key in STORED_KEYS}
    values |= {f"draft.{key}": spec[key] for key in _SPEC_KEYS if key in spec}
    values["draft.vocab_size"] = None if spec["vocab_size"] == spec["target_vocab_size"] else spec["vocab_size"]
    if config.draft.head_init == "random":  # If the user changed that, the run is refused for it, and not for these.
        values |= {"draft.freeze_head": False, "draft.loss_vocab_size": None}
    values["train.epochs"], values["train.minutes"] = None, settings.get("train.minutes")
    if all(map(config.is_open, _LENGTH)):
        values["train.max_steps"] = settings["train.max_steps"]
    return config.fill(values, "the run's checkpoint")
