"""Runs the preflight checks with the user's layout, precision, optimizer, kernels, target and launcher."""

import logging
import math
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory

from megatron_ext.backends.transformers import TransformersBackend
from megatron_ext.errors import UserError, require
from megatron_ext.kernels.trial import TOLERANCES, Trial
from megatron_ext.parallel.layouts import Layout
from megatron_ext.preflight.checks import Finding, run_checks
from megatron_ext.preflight.tiny_run import SPEC, TinyRun
from megatron_ext.run.resolve import provisional_spec, resolve_inputs, resolve_kernels
from megatron_ext.run.session import Session
from megatron_ext.target.modes import pass_error

logger = logging.getLogger(__name__)

_KERNELS, _PACKED_PASS = "fused kernels", "target's packed pass"
_FIXES = {_KERNELS: "Set draft.kernels=torch.", _PACKED_PASS: "Set draft.kernels=torch, or target.attention=sdpa."}
_LAYOUT_FIX = "Don't train with this layout and precision; try another."


def preflight(session: Session) -> list[Finding]:
    """Raises if a check fails on any rank."""
    config, world = session.config, session.world
    layout = Layout(config.parallel, config.precision, config.optimizer)
    logger.info("Checking %d x %s: %s.", world.size, world.device.type, layout)
    findings = []
    for finding in chain(_check_layout(session, layout), _check_kernels_and_target(session, layout)):
        findings.append(max(world.gather(finding), key=lambda one: (not one.passed, one.error)))
        logger.info("%s", findings[-1])
    failed = [finding.name for finding in findings if not finding.passed]
    fixes = " ".join(dict.fromkeys(_FIXES.get(name, _LAYOUT_FIX) for name in failed))
    with world.together():
        require(not failed, f"Preflight failed: {', '.join(failed)}. {fixes}")
    return findings


def _check_layout(session: Session, layout: Layout) -> Iterator[Finding]:
    config, world, stack = session.config, session.world, session.stack

    def shared_folder(_: object) -> Path:  # In output_dir, so that the save also shows that all nodes see it.
        config.folder.mkdir(parents=True, exist_ok=True)
        return Path(stack.enter_context(TemporaryDirectory(prefix="preflight-", dir=config.folder)))

    shared = world.by_leader(shared_folder)
    require(
        all(world.gather(shared.is_dir())), f"Not every rank sees {config.folder}. Put output_dir on shared storage."
    )
    scratch = Path(stack.enter_context(TemporaryDirectory()))
    tiny = TinyRun(layout, world, scratch, 3 * world.size + 1, config.draft.freeze_head, config.draft.method)
    for quietened in (logging.getLogger(f"megatron_ext.{name}") for name in ("training", "monitoring", "block")):
        stack.callback(quietened.setLevel, quietened.level)
        quietened.setLevel(logging.ERROR)
    return run_checks(tiny, shared, exact=world.device.type == "cpu" or config.train.deterministic)


def _check_kernels_and_target(session: Session, layout: Layout) -> Iterator[Finding]:
    """Checks the kernels and the target as training would load them.

    With no target, the kernels get the tiny run's sizes.
    """
    world, has_target = session.world, _finds_target(session)
    session = resolve_inputs(session) if has_target else session
    spec, dtype = provisional_spec(session) if has_target else SPEC, layout.dtype(world.device)
    own: list[Trial] = []

    def gather(trial: Trial) -> list[Trial]:
        own.append(trial)
        return world.gather(trial)

    session = resolve_kernels(session, spec, gather)
    for trial in own:  # There is none if the run wouldn't consider Triton.
        yield Finding(_KERNELS, math.inf if trial.fault else trial.error, TOLERANCES[dtype])
    if has_target:
        yield Finding(_PACKED_PASS, *pass_error(TransformersBackend(session).target(spec.taps)))


def _finds_target(session: Session) -> bool:
    """Returns True if there is a target to check. A cluster can be checked before its users have the model."""
    if not session.config.target.name:
        logger.info("With no target.name, the %s is not checked.", _PACKED_PASS)
        return False
    try:
        _ = session.files
    except UserError as error:
        logger.warning("The %s is not checked. %s", _PACKED_PASS, error)
        return False
    return True
