"""Runs the preflight checks with the user's layout, precision, optimizer and launcher."""

import logging
from pathlib import Path
from tempfile import TemporaryDirectory

from megatron_ext.errors import require
from megatron_ext.parallel.layouts import Layout
from megatron_ext.preflight.checks import Finding, run_checks
from megatron_ext.preflight.tiny_run import TinyRun
from megatron_ext.stages.session import Session

logger = logging.getLogger(__name__)


def preflight(session: Session) -> list[Finding]:
    """Raises if a check fails on any rank."""
    config, world, stack = session.config, session.world, session.stack
    layout = Layout(config.parallel, config.precision, config.optimizer)
    logger.info("Checking %d x %s: %s.", world.size, world.device.type, layout)

    def shared_folder(_: object) -> Path:  # In output_dir, so that the save also shows that all nodes see it.
        config.folder.mkdir(parents=True, exist_ok=True)
        return Path(stack.enter_context(TemporaryDirectory(prefix="preflight-", dir=config.folder)))

    shared = world.by_leader(shared_folder)
    require(
        all(world.gather(shared.is_dir())), f"Not every rank sees {config.folder}. Put output_dir on shared storage."
    )
    scratch = Path(stack.enter_context(TemporaryDirectory()))
    tiny = TinyRun(layout, world, scratch, 3 * world.size + 1, config.draft.freeze_head)
    loop_log = logging.getLogger("megatron_ext.training"), logging.getLogger("megatron_ext.monitoring")
    for quietened in loop_log:
        stack.callback(quietened.setLevel, quietened.level)
        quietened.setLevel(logging.ERROR)
    findings = []
    for finding in run_checks(tiny, shared, exact=world.device.type == "cpu" or config.train.deterministic):
        findings.append(max(world.gather(finding), key=lambda one: one.error))
        logger.info("%s", findings[-1])
    failed = ", ".join(finding.name for finding in findings if not finding.passed)
    with world.together():
        require(not failed, f"Preflight failed: {failed}. Don't train with this layout and precision; try another.")
    return findings
