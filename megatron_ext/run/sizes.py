"""Finds the largest micro-batch and chunk of draft rows that fit the device. Neither size changes a gradient."""

from megatron_ext.config import Config
from megatron_ext.drafting.spec import Spec
from megatron_ext.files import gigabytes
from megatron_ext.parallel.memory import own_bytes, total_bytes
from megatron_ext.run.memory import Estimate, estimate
from megatron_ext.run.session import Session
from megatron_ext.settings.device import size_candidates, with_fp8, with_plain_sizes
from megatron_ext.settings.scale import Scale
from megatron_ext.target.model import packing_limit

_ESTIMATE_ERROR = 1.15
_RUNTIME_BYTES = {"cpu": 10**9, "cuda": 3 * 10**9}
"""The memory that the estimate of tensors leaves out: the libraries' workspaces and NCCL's buffers."""
_H100_BYTES = 83 * 10**9
"""The memory that an 80 GB card has free at start-up. A dry run assumes this where there is no GPU to ask."""


def resolve_sizes(session: Session, spec: Spec, scale: Scale) -> Session:
    """Returns a session whose open `DEVICE_KEYS` have the largest choice that fits, or else the smallest."""
    memory = _memory_to_train_in(session, scale)
    wording = gigabytes(round(memory, -9)) if scale.devices.type == "cuda" else "its free memory"
    for config in size_candidates(session.config, scale, packing_limit(session.files.config), wording):
        if _fits(session, config, spec, scale, memory):
            break
    return session.with_config(config)


def fits_with_fp8(session: Session, spec: Spec, scale: Scale) -> bool:
    """Returns True if an FP8 copy of the weights fits without forcing sizes below the plain ones."""
    config = with_plain_sizes(with_fp8(session.config, True, "a trial"))
    memory = _memory_to_train_in(session, scale)
    return _has_room(estimate_for(session, config, spec, scale).peak, scale, memory)


def estimate_for(session: Session, config: Config, spec: Spec, scale: Scale) -> Estimate:
    devices, kept = scale.devices, min(scale.corpus.common_tokens, config.features.kept_tokens)
    return estimate(config, session.files, spec, devices.type, devices.ranks, session.backend.reader.loads_layers, kept)


def _fits(session: Session, config: Config, spec: Spec, scale: Scale, memory: int) -> bool:
    found = estimate_for(session, config, spec, scale)
    reads_a_cache = scale.is_cached or config.features.cache == "always"
    return _has_room(found.peak_from_cache if reads_a_cache else found.peak, scale, memory)


def _has_room(peak: int, scale: Scale, memory: int) -> bool:
    return _ESTIMATE_ERROR * peak + _RUNTIME_BYTES[scale.devices.type] <= memory


def _memory_to_train_in(session: Session, scale: Scale) -> int:
    """Returns the bytes that training may use on each device.

    An engine beside training takes half of each GPU. It may be running now, so the free memory is no guide.
    """
    world, has_engine = session.world, session.config.engine.python and not session.backend.reader.is_users
    if scale.devices.type != world.device.type:
        return _H100_BYTES // 2 if has_engine else _H100_BYTES
    return total_bytes(world) // 2 if has_engine and world.device.type == "cuda" else own_bytes(world)
