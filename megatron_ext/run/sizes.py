"""Finds the largest micro-batch and chunk of draft rows that fit the device. Neither size changes a gradient."""

from megatron_ext.drafting.spec import Spec
from megatron_ext.files import gigabytes
from megatron_ext.run.device import device_of
from megatron_ext.run.needs import training_need
from megatron_ext.run.session import Session
from megatron_ext.settings.device import size_candidates, with_fp8, with_plain_sizes
from megatron_ext.settings.scale import Scale
from megatron_ext.target.model import packing_limit


def resolve_sizes(session: Session, spec: Spec, scale: Scale) -> Session:
    """Returns a session whose open `DEVICE_KEYS` have the largest choice that fits, or else the smallest."""
    device, limit = device_of(session), packing_limit(session.files.config)

    wording = "its free memory"
    if device.type == "cuda":
        wording = gigabytes(round(training_need(session, spec, scale, device).available, -9))
    for config in size_candidates(session.config, scale, limit, wording):
        if training_need(session.with_config(config), spec, scale, device).surely_fits:
            break
    return session.with_config(config)


def fits_with_fp8(session: Session, spec: Spec, scale: Scale) -> bool:
    """Returns True if an FP8 copy of the weights fits without forcing sizes below the plain ones."""
    trial = session.with_config(with_plain_sizes(with_fp8(session.config, True, "a trial")))
    return training_need(trial, spec, scale, device_of(session), live=True).surely_fits
