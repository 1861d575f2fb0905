"""The device that a job is sized for: this rank's, or the one that a dry run assumes."""

import socket
from dataclasses import dataclass

import torch

from megatron_ext.config import Config
from megatron_ext.hardware.cards import USABLE, Card
from megatron_ext.hardware.rates import Rates, measured_rates, planned_card
from megatron_ext.kernels.fp8 import has_fp8
from megatron_ext.parallel.memory import own_bytes, total_bytes
from megatron_ext.run.session import Session
from megatron_ext.settings.scale import Devices

_USUAL_CARD = "h100"
"""A dry run assumes this where there is no GPU to ask, and `plan.gpu` names none."""


@dataclass(frozen=True)
class Device:
    """One rank's device. If the ranks' devices differ, it has the least of each figure."""

    type: str
    name: str
    memory: int
    """The bytes that the job may use."""
    has_fp8: bool


def planned_devices(session: Session) -> Devices:
    """Returns the devices of all ranks. A dry run in one process plans for the job that the `slurm` keys describe."""
    config, world = session.config, session.world
    if not _follows_slurm(session):
        return world.broadcast(Devices.here("cuda" if _assumed_card(session) else world.device.type, world.size))
    ranks = config.slurm.nodes * max(config.slurm.gpus_per_node, 1)
    return Devices.here("cuda" if _plans_for_gpus(config) else "cpu", ranks)


def ranks_on_a_node(session: Session) -> int:
    config, world = session.config, session.world
    if _follows_slurm(session):
        return max(config.slurm.gpus_per_node, 1)
    return world.size // len(set(world.gather(socket.gethostname())))


def device_of(session: Session) -> Device:
    """Describes the device. Every rank must call this."""
    world = session.world
    if card := _assumed_card(session):
        return Device("cuda", card.name, card.usable_bytes, card.fp8_tflops is not None)
    if world.device.type == "cpu":
        return Device("cpu", "cpu", own_bytes(world), has_fp8=False)
    # The run's own engine may be running now, and the free memory is then no guide.
    memory = round(USABLE * total_bytes(world)) if session.config.engine.python else own_bytes(world)
    return Device("cuda", torch.cuda.get_device_name(world.device), memory, all(world.gather(has_fp8(world.device))))


def rates_of(session: Session, dtype: torch.dtype) -> Rates:
    """Returns the device's speeds. One that is not in the table of cards is measured, in `dtype`."""
    card = _assumed_card(session) or planned_card(session.config.plan, session.world.device)
    return Rates.of(card) if card else measured_rates(session.world.device, dtype)


def _assumed_card(session: Session) -> Card | None:
    """Returns the card that a dry run assumes in place of this rank's device, if any. A real run assumes none."""
    config = session.config
    if not config.dry_run:
        return None
    lacks_gpu = _follows_slurm(session) and _plans_for_gpus(config) and session.world.device.type == "cpu"
    return config.plan.named_card() or (config.plan.known_cards()[_USUAL_CARD] if lacks_gpu else None)


def _follows_slurm(session: Session) -> bool:
    config = session.config
    return config.dry_run and session.world.size == 1 and (config.parallel.device != "cpu" or bool(config.plan.gpu))


def _plans_for_gpus(config: Config) -> bool:
    return bool(config.slurm.gpus_per_node or config.plan.gpu)
