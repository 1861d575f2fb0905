"""The rule that sizes a micro-batch and a chunk of the draft's rows for the device. Neither changes a gradient."""

from collections.abc import Iterator

from megatron_ext.config import DEVICE_KEYS, Config
from megatron_ext.drafting.spec import Spec
from megatron_ext.files import gigabytes
from megatron_ext.parallel.memory import own_bytes, total_bytes
from megatron_ext.run.memory import Estimate, estimate
from megatron_ext.run.scale import Scale
from megatron_ext.run.session import Session
from megatron_ext.target.model import packing_limit

_PLAIN = (8192, 16_384)
"""The values of `DEVICE_KEYS` that suit a CPU's caches. On a GPU, smaller ones make the step wait for the host."""
_SMALLER = [_PLAIN, (4096, 8192), (2048, 4096), (1024, 2048)]
_LARGER = [(32_768, 262_144), (32_768, 131_072), (16_384, 131_072), (16_384, 65_536), (8192, 65_536), (8192, 32_768)]
_CHOICES = {"cpu": _SMALLER, "cuda": [*_LARGER, *_SMALLER]}
_FOR_BLOCKS = [(8192, 131_072), (8192, 65_536), (8192, 32_768), *_SMALLER]
"""A block drafter never waits for the host. It gains only from a chunk so large that no layer is recomputed."""
_ESTIMATE_ERROR = 1.15
_RUNTIME_BYTES = {"cpu": 10**9, "cuda": 3 * 10**9}
"""What no estimate of tensors holds: the libraries' workspaces and NCCL's buffers."""
_H100_BYTES = 83 * 10**9
"""What an 80 GB card has free at start-up. A dry run assumes it where there is no GPU to ask."""


def resolve_sizes(session: Session, spec: Spec, scale: Scale) -> None:
    """Fills those of `DEVICE_KEYS` that are open with the largest choice that fits, or else the smallest."""
    memory = _memory_to_train_in(session, scale)
    for config in _candidates(session, scale, memory):
        if _fits(session, config, spec, scale, memory):
            break
    session.config = config


def fits_with_fp8(session: Session, spec: Spec, scale: Scale) -> bool:
    """Whether an FP8 copy of the weights fits without forcing sizes below the plain ones."""
    config = session.config.fill({"target.fp8": True}, "a trial", overrule=True)
    config = config.fill(dict(zip(DEVICE_KEYS, _PLAIN, strict=True)), "a trial")
    memory = _memory_to_train_in(session, scale)
    return _has_room(estimate_for(session, config, spec, scale).peak, scale, memory)


def estimate_for(session: Session, config: Config, spec: Spec, scale: Scale) -> Estimate:
    devices, kept = scale.devices, min(scale.corpus.common_tokens, config.features.kept_tokens)
    return estimate(config, session.files, spec, devices.type, devices.ranks, session.backend.reader.loads_layers, kept)


def _candidates(session: Session, scale: Scale, memory: int) -> Iterator[Config]:
    source = f"the rule: as large as pays on a {scale.devices.type} device, and fits in {_rounded(memory, scale)}"
    limit = packing_limit(session.files.config)
    on_gpu = scale.devices.type == "cuda"
    for tokens, rows in _FOR_BLOCKS if on_gpu and scale.guesses_in_blocks else _CHOICES[scale.devices.type]:
        # A sharded target reads each micro-batch in one call.
        sizes = int(min(tokens, limit)) if session.config.target.shard else tokens, rows
        yield session.config.fill(dict(zip(DEVICE_KEYS, sizes, strict=True)), source)


def _rounded(memory: int, scale: Scale) -> str:
    return gigabytes(round(memory, -9)) if scale.devices.type == "cuda" else "its free memory"


def _fits(session: Session, config: Config, spec: Spec, scale: Scale, memory: int) -> bool:
    found = estimate_for(session, config, spec, scale)
    reads_a_cache = scale.is_cached or config.features.cache == "always"
    return _has_room(found.peak_from_cache if reads_a_cache else found.peak, scale, memory)


def _has_room(peak: int, scale: Scale, memory: int) -> bool:
    return _ESTIMATE_ERROR * peak + _RUNTIME_BYTES[scale.devices.type] <= memory


def _memory_to_train_in(session: Session, scale: Scale) -> int:
    """An engine beside training takes half of each GPU. It may be running now, so the free memory says nothing."""
    world, has_engine = session.world, session.config.engine.python and not session.backend.reader.is_users
    if scale.devices.type != world.device.type:
        return _H100_BYTES // 2 if has_engine else _H100_BYTES
    return total_bytes(world) // 2 if has_engine and world.device.type == "cuda" else own_bytes(world)
