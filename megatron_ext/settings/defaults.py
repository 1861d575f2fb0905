"""The first step of resolving a config: what follows from `draft.method` alone. It needs no torch."""

from pathlib import Path

from megatron_ext.config import METHOD_KEYS, Config, Filled
from megatron_ext.drafting.config import DraftConfig
from megatron_ext.methods import DEFAULTS

_REASONS = {
    "optimizer.name": "Muon learns most from a token",
    "optimizer.schedule": "a straight line from the peak to almost nothing",
    "optimizer.warmup_fraction": "a fiftieth of the run",
    "optimizer.min_lr_ratio": "a fiftieth of the peak",
    "optimizer.muon_balance": "a target's channels differ a hundredfold in size",
    "draft.attention_init": "a start fitted to the target's states",
    "draft.chain_top_k": "a chain ends at its first miss, as it does in an engine",
}
"""`config.yaml` and the dry run give these reasons for the dataclasses' defaults."""


def with_method_defaults(config: Config) -> Config:
    method, bare = config.draft.method, Config()
    own = DEFAULTS.get(method, {}) | {"output_dir": str(Path(bare.output_dir).with_name(method))}
    loss = own.get("draft.loss", bare.draft.loss) if config.is_open("draft.loss") else config.draft.loss
    if DraftConfig(loss=loss).weighs_prefixes:  # Its weights take the place of both.
        own |= {"draft.depth_decay": 1.0, "draft.chain_top_k": None}
    config = config.fill({key: bare.get(key) for key in METHOD_KEYS} | own, f"the default for {method}")
    common = {key: Filled(bare.get(key), f"the rule: {reason}") for key, reason in _REASONS.items() if key not in own}
    return config.fill_each(common)


def with_refresh_defaults(config: Config) -> Config:
    """Fills a refresh's defaults. Nobody watches a refresh, and a week of logs has a broken line or two."""
    values = {"output_dir": "outputs/refresh", "data.held_out": 0.1, "data.on_bad_record": "skip"}
    values["draft.growth"] = 20.0  # The first draft's shape stays for all the weeks to come.
    return config.fill(values, "the default for refresh")
