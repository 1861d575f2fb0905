"""The drafting methods, by their value of `draft.method`. Each is imported on first use, since that needs torch."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megatron_ext.errors import UserError, require

if TYPE_CHECKING:
    from megatron_ext.drafting.protocols import Method

type AnyMethod = Method[Any, Any]


def _eagle3() -> AnyMethod:
    from megatron_ext.eagle3.method import Eagle3

    return Eagle3()


def _dspark() -> AnyMethod:
    from megatron_ext.block.method import DSpark

    return DSpark()


def _dflash() -> AnyMethod:
    from megatron_ext.block.method import DFlash

    return DFlash()


def _dflash2() -> AnyMethod:
    from megatron_ext.block.method import DFlash2

    return DFlash2()


def _mtp() -> AnyMethod:
    from megatron_ext.mtp.method import Mtp

    return Mtp()


METHODS: dict[str, Callable[[], AnyMethod]] = {
    "eagle3": _eagle3,
    "dspark": _dspark,
    "dflash": _dflash,
    "dflash2": _dflash2,
    "mtp": _mtp,
}
SHIPPED_METHOD = "mtp"
SHIPPED = f"target:{SHIPPED_METHOD}"
"""The name for the MTP head that the target ships with. It works wherever a draft is named."""
_WITHOUT_EXTRA_NORMS = {"draft.fc_norm": False, "draft.norm_output": False}
_FOR_BLOCK_DRAFTERS = {"draft.depth_decay": math.exp(-1 / 4), **_WITHOUT_EXTRA_NORMS}
DEFAULTS: dict[str, dict[str, Any]] = {
    "dspark": {"draft.loss": "dspark", **_FOR_BLOCK_DRAFTERS},
    "dflash": {"draft.loss": "hard_cross_entropy", **_FOR_BLOCK_DRAFTERS},
    "dflash2": {"draft.vocab_size": None, **_FOR_BLOCK_DRAFTERS},
    "mtp": {
        **_WITHOUT_EXTRA_NORMS,
        "draft.attention_init": "random",
        "draft.freeze_head": True,
        **dict.fromkeys(["draft.loss_vocab_size", "draft.layers", "draft.window", "draft.intermediate_size"]),
        "optimizer.name": "adamw",
    },
}
"""The defaults in which a method differs from the dataclasses, which have EAGLE-3's, or from the rules."""


def method_named(name: str) -> AnyMethod:
    require(name in METHODS, f"The checkpoint holds a {name} draft, which this release lacks. Upgrade to open it.")
    return METHODS[name]()


def method_of_folder(folder: Path) -> AnyMethod:
    """Returns the method of an exported or published draft."""
    from megatron_ext.publishing.folders import read_config

    config, methods = read_config(folder), [load() for load in METHODS.values()]
    for method in reversed(methods):  # EAGLE-3's oldest configs say least, so it is asked last.
        if method.recognises(config):
            return method
    titles = " or ".join(method.title for method in methods)
    raise UserError(
        f"{folder} is not an {titles} draft. draft.path or eval.draft names a draft, and target.name the model."
    )
