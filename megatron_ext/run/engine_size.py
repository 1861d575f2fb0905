"""The size of the target in an engine that a run starts, under `engine.tensor_parallel` and `engine.args`."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from megatron_ext.errors import UserError
from megatron_ext.hardware.roofline import ModelShape
from megatron_ext.run.session import Session
from megatron_ext.target.shape import quantised_bytes, shape_of
from megatron_ext.target.size import measure

_QUANTISED_ON_LOADING = {"fp8": 1, "experts_int8": 1, "bitsandbytes": 0.5}
"""The bytes for a parameter, for the values of `--quantization` that apply to an unquantised checkpoint."""


@dataclass(frozen=True)
class EngineSize:
    """What one of the engine's devices holds."""

    shape: ModelShape
    weight_bytes: int
    asked_fraction: float | None
    """The user's `--gpu-memory-utilization`, which replaces ours."""
    cache_share: float
    """One device's keys and values, as a fraction of the whole model's in `target.dtype`."""
    state_bytes: int
    """The bytes of one layer's hidden state for a token."""

    @classmethod
    def of(cls, session: Session, device_type: str) -> Self:
        files, engine = session.files, session.config.engine
        flags, shape = _memory_flags(engine.args), shape_of(files, device_type)
        if not quantised_bytes(files.model_config) and flags.quantization in _QUANTISED_ON_LOADING:
            shape = replace(shape, weight_bytes=_QUANTISED_ON_LOADING[flags.quantization])
        stages = max(flags.pipeline_parallel_size, 1)
        weights = (shape.dense + shape.experts) * shape.weight_bytes + measure(
            files
        ).embedding_and_head * shape.head_bytes
        on_one = weights / (engine.tensor_parallel * stages) - flags.cpu_offload_gb * 2**30
        # A key's head is never split, and latent attention has only one.
        is_latent = getattr(files.config, "kv_lora_rank", None)
        heads = 1 if is_latent else getattr(files.config, "num_key_value_heads", None) or engine.tensor_parallel
        narrowed = 1 / shape.head_bytes if flags.kv_cache_dtype.startswith("fp8") else 1
        cache_share = narrowed / (min(engine.tensor_parallel, heads) * stages)
        state_bytes = round(files.config.hidden_size * shape.head_bytes)
        return cls(shape, round(max(on_one, 0)), flags.gpu_memory_utilization, cache_share, state_bytes)

    def cache_bytes(self, tokens: int, taps: Sequence[int] = ()) -> int:
        """Returns the cache of one sequence. With `taps`, it also holds those layers' states and the last one's."""
        states = (len(taps) + 1) * self.state_bytes * tokens if taps else 0
        return round(self.shape.cached_bytes(tokens) * self.cache_share + states)


def _memory_flags(words: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--gpu-memory-utilization", "--gpu_memory_utilization", type=float)
    parser.add_argument("--cpu-offload-gb", "--cpu_offload_gb", type=float, default=0)
    parser.add_argument("--pipeline-parallel-size", "--pipeline_parallel_size", "-pp", type=int, default=1)
    parser.add_argument("--kv-cache-dtype", "--kv_cache_dtype", default="auto")
    parser.add_argument("--quantization", "-q")
    try:
        return parser.parse_known_args(list(map(str, words)))[0]
    except argparse.ArgumentError as error:
        raise UserError(f"engine.args has a bad {error}.") from error
