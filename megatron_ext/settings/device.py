"""The settings that follow from the device: the kernels, FP8, and the sizes of a micro-batch and of a chunk."""

from collections.abc import Iterator

from megatron_ext.config import DEVICE_KEYS, Config
from megatron_ext.settings.scale import Scale

_PLAIN = (8192, 16_384)
"""The values of `DEVICE_KEYS` that suit a CPU's caches. On a GPU, smaller ones make the step wait for the host."""
_SMALLER = [_PLAIN, (4096, 8192), (2048, 4096), (1024, 2048)]
_LARGER = [(32_768, 262_144), (32_768, 131_072), (16_384, 131_072), (16_384, 65_536), (8192, 65_536), (8192, 32_768)]
_CHOICES = {"cpu": _SMALLER, "cuda": [*_LARGER, *_SMALLER]}
_FOR_BLOCKS = [(8192, 131_072), (8192, 65_536), (8192, 32_768), *_SMALLER]
"""The choices for a block drafter, which never waits for the host.

It gains only from a chunk so large that no layer is recomputed.
"""
SMALLEST_SIZES = dict(zip(DEVICE_KEYS, _SMALLER[-1], strict=True))


def with_open(config: Config) -> Config:
    """Returns a copy in which the sizes and FP8 are left to the rules, even if the user set them."""
    config = config.fill(SMALLEST_SIZES, "a trial", overrule=True)
    return with_fp8(config, False, "a trial") if config.target.fp8 is True else config


def with_kernels(config: Config, kernels: str) -> Config:
    if kernels == config.draft.kernels:
        return config
    return config.fill({"draft.kernels": kernels}, "the device", overrule=True)


def with_fp8(config: Config, fp8: bool, source: str) -> Config:
    return config.fill({"target.fp8": fp8}, source, overrule=True)


def with_plain_sizes(config: Config) -> Config:
    return config.fill(dict(zip(DEVICE_KEYS, _PLAIN, strict=True)), "a trial")


def size_candidates(config: Config, scale: Scale, packing_limit: float, memory: str) -> Iterator[Config]:
    """Yields the config with each choice of sizes, the largest first. `memory` describes what they must fit in."""
    source = f"the rule: as large as pays on a {scale.devices.type} device, and fits in {memory}"
    on_gpu = scale.devices.type == "cuda"
    for tokens, rows in _FOR_BLOCKS if on_gpu and scale.guesses_in_blocks else _CHOICES[scale.devices.type]:
        # A sharded target reads each micro-batch in one call.
        sizes = int(min(tokens, packing_limit)) if config.target.shard else tokens, rows
        yield config.fill(dict(zip(DEVICE_KEYS, sizes, strict=True)), source)
