"""The first step of resolving a config: what follows from `draft.method` alone. It needs no torch."""

from pathlib import Path

from megatron_ext.config import METHOD_KEYS, Config, Filled
from megatron_ext.methods import DEFAULTS

_FOR_EVERY_METHOD = {
    "optimizer.name": Filled("muon", "the rule: Muon learns most from a token"),
    "optimizer.schedule": Filled("linear", "the rule: a straight line from the peak to almost nothing"),
    "optimizer.warmup_fraction": Filled(0.02, "the rule: a fiftieth of the run"),
    "optimizer.min_lr_ratio": Filled(0.02, "the rule: a fiftieth of the peak"),
    "draft.attention_init": Filled("copying", "the rule: a start fitted to the target's states"),
    "draft.chain_top_k": Filled(1, "the rule: a chain ends at its first miss, as it does in an engine"),
}


def with_method_defaults(config: Config) -> Config:
    method, plain = config.draft.method, Config()
    values = {key: plain.get(key) for key in METHOD_KEYS} | DEFAULTS.get(method, {})
    values["output_dir"] = str(Path(plain.output_dir).with_name(method))
    common = {key: filled for key, filled in _FOR_EVERY_METHOD.items() if key not in DEFAULTS.get(method, {})}
    return config.fill(values, f"the default for {method}").fill_each(common)


def with_refresh_defaults(config: Config) -> Config:
    """Nobody watches a refresh, and a week of logs has a broken line or two."""
    values = {"output_dir": "outputs/refresh", "data.held_out": 0.1, "data.on_bad_record": "skip"}
    return config.fill(values, "the default for refresh")
