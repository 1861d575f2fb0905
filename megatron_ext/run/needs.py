"""The memory that each phase of a job needs on a device, and what the device has for it."""

import math
from dataclasses import dataclass

import numpy as np

from megatron_ext.backends.engines import BESIDE_TRAINING, longest_sequence, memory_fraction
from megatron_ext.config import Config
from megatron_ext.drafting.spec import Spec
from megatron_ext.hardware.cards import USABLE
from megatron_ext.run.device import Device
from megatron_ext.run.engine_size import EngineSize
from megatron_ext.run.memory import Estimate, estimate
from megatron_ext.run.session import Session
from megatron_ext.settings.budget import would_cache
from megatron_ext.settings.rules import planned_tokens
from megatron_ext.settings.scale import Scale
from megatron_ext.target.memory import TargetMemory

ESTIMATE_ERROR = 1.15
_RUNTIME_BYTES = {"cpu": 0, "cuda": 3 * 10**9}
"""The memory that the estimate of tensors leaves out: the libraries' workspaces and NCCL's buffers."""
_SPARE_BYTES = {"cpu": 10**9, "cuda": 0}
"""A CPU's runtime is loaded before its memory is measured. Training's sizes still leave this much for it to grow."""


@dataclass(frozen=True)
class Need:
    """One phase's bytes on a device."""

    phase: str
    tensors: dict[str, int]
    runtime: int
    available: int
    in_worst_case: int = 0
    """The further bytes that are needed in the worst micro-batch that there could be."""

    @property
    def total(self) -> int:
        return sum(self.tensors.values()) + self.runtime

    @property
    def at_most(self) -> int:
        """The bytes in the worst case, if the estimate is also too low by its whole error."""
        return round(ESTIMATE_ERROR * (sum(self.tensors.values()) + self.in_worst_case)) + self.runtime

    @property
    def fits(self) -> bool:
        return self.total <= self.available

    @property
    def surely_fits(self) -> bool:
        return self.at_most <= self.available

    @property
    def may_fit(self) -> bool:
        """False only if the tensors alone, without the runtime's allowance, are over by more than the error."""
        return sum(self.tensors.values()) <= ESTIMATE_ERROR * self.available


def needs_of(session: Session, spec: Spec, scale: Scale, device: Device, generates: bool) -> list[Need]:
    """Returns the needs of a job's phases, the tightest first."""
    config, backend = session.config, session.backend
    needs, is_live = [training_need(session, spec, scale, device)], not reads_a_cache(session, scale)
    reads_alone = not (is_live or scale.is_cached) or config.data.eval or config.data.held_out
    if config.engine.python and is_live and not backend.reader.is_users:
        needs.append(_engine_need(session, spec, scale, device, beside_training=True))
    elif (reads_alone and not backend.reader.is_users) or (generates and not config.generate.server):
        needs.append(
            _engine_need(session, spec, scale, device, beside_training=False)
            if config.engine.python
            else _target_need(session, spec, scale, device)
        )
    return sorted(needs, key=lambda need: need.available / max(need.total, 1))


def training_need(session: Session, spec: Spec, scale: Scale, device: Device, live: bool = False) -> Need:
    """With `live`, the features are taken to be computed beside training, whether or not they would be cached."""
    usual, worst = (estimate_for(session, spec, scale, in_worst_case=is_worst) for is_worst in (False, True))
    available = device.memory
    if reads_a_cache(session, scale) and not live:
        usual, worst = usual.from_cache, worst.from_cache
    elif session.config.engine.python and not session.backend.reader.is_users and device.type == "cuda":
        available = round(available * (1 - (EngineSize.of(session, device.type).asked_fraction or BESIDE_TRAINING)))
    in_worst_case = max(worst.peak - usual.peak, 0) + _SPARE_BYTES[device.type]
    return Need("training", usual.at_peak, _RUNTIME_BYTES[device.type], available, in_worst_case)


def estimate_for(
    session: Session, spec: Spec, scale: Scale, loads_layers: bool | None = None, in_worst_case: bool = False
) -> Estimate:
    config, devices, corpus = session.config, scale.devices, scale.corpus
    anchors = np.minimum(corpus.answers, config.draft.block.anchors) if scale.guesses_in_blocks else corpus.answers
    return estimate(
        *(config, session.files, spec, devices.type, devices.ranks),
        loads_layers=session.backend.reader.loads_layers if loads_layers is None else loads_layers,
        kept_tokens=min(corpus.common_tokens, config.features.kept_tokens),
        longest_row=_longest_row(config, scale),
        rows_a_step=min(config.train.global_batch_size, math.ceil(corpus.rows_an_epoch)),
        anchored=None if in_worst_case else min(float(anchors.sum() / corpus.lengths.sum()), 1),
    )


def reads_a_cache(session: Session, scale: Scale) -> bool:
    """Returns True if training will read its features from a cache, provided that the disk has room."""
    config = session.config
    if scale.is_cached or config.features.cache == "always":
        return True
    is_reused = planned_tokens(config, scale) > scale.corpus.answer_tokens_an_epoch
    return is_reused and would_cache(config, scale) and not session.backend.reader.is_users


def _longest_row(config: Config, scale: Scale) -> int:
    may_be_guessed = config.dry_run and config.trains_on_generated
    return config.data.max_length if may_be_guessed else int(scale.corpus.lengths.max())


def _target_need(session: Session, spec: Spec, scale: Scale, device: Device) -> Need:
    """The decoder takes its KV cache from what is free, and needs room for at least one conversation."""
    cache = _longest_row(session.config, scale) * TargetMemory(session.files, device.type).cached_token()
    tensors = estimate_for(session, spec, scale, loads_layers=True).of_target | {"KV cache": cache}
    return Need("the target", tensors, _RUNTIME_BYTES[device.type], device.memory)


def _engine_need(session: Session, spec: Spec, scale: Scale, device: Device, beside_training: bool) -> Need:
    """vLLM doesn't start unless its part of each GPU holds the weights and the cache of one longest sequence."""
    engine, found = EngineSize.of(session, device.type), estimate_for(session, spec, scale, loads_layers=False)
    longest = min(longest_sequence(session.config), session.files.context_length)
    tensors = {"engine's weights": engine.weight_bytes, "engine's KV cache": engine.cache_bytes(longest, spec.taps)}
    if device.type == "cpu":
        available = device.memory - (found.peak if beside_training else sum(found.of_target.values()))
    else:
        total = device.memory / USABLE
        usual = memory_fraction(device.memory - sum(found.of_target.values()), total)
        available = round(total * (engine.asked_fraction or usual * (BESIDE_TRAINING if beside_training else 1)))
    phase = "the engine beside training" if beside_training else "the engine"
    return Need(phase, tensors, _RUNTIME_BYTES[device.type], max(available, 0))
