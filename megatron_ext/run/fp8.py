"""Resolves `target.fp8`, which says whether training reads the target's hidden states in FP8."""

import logging

from megatron_ext.data.corpus.stored import Corpus
from megatron_ext.drafting.spec import Spec
from megatron_ext.errors import UserError, one_line, require
from megatron_ext.features.fidelity import Fidelity
from megatron_ext.monitoring.progress import progress
from megatron_ext.run.device import device_of
from megatron_ext.run.features import has_captured, is_cached
from megatron_ext.run.session import Session
from megatron_ext.run.sizes import fits_with_fp8
from megatron_ext.settings.device import with_fp8
from megatron_ext.settings.scale import Scale

logger = logging.getLogger(__name__)

LEAST_AGREEMENT, MOST_ERROR = 0.9, 0.15
"""The limits for `target.fp8=auto` on equal top tokens and on relative error. docs/performance.md has the trials."""
_BROKEN_ERROR = 0.7
"""Hidden states that are unrelated to the exact ones have a relative error of at least 1."""


def adopt_stored_fp8(session: Session, corpus: Corpus, spec: Spec) -> Session:
    """Under `auto`, a resumed run keeps its choice, and states that are on disk already are used as they are."""
    if session.config.target.fp8 != "auto":
        return session
    if session.resumed_run:
        return _decided(session, session.resumed_run.settings["target.fp8"], "the stored run")
    if is_cached(session, corpus, spec, fp8=False) or has_captured(session, spec):
        return _decided(session, False, "the exact states that are stored")
    return _decided(session, True, "the feature cache") if is_cached(session, corpus, spec, fp8=True) else session


def resolve_fp8(session: Session, corpus: Corpus, spec: Spec, scale: Scale) -> Session:
    """Returns a session with `target.fp8` decided. It may load the target, so the kernels must be resolved first."""
    if session.config.target.fp8 == "auto":
        reason = _reason_not_to_try(session, spec, scale) or _fault_of_trial(session, corpus, spec)
        if reason and session.world.device.type == "cuda":
            logger.info("Training reads the target's exact states, and not FP8 ones, as %s.", reason)
        rule = reason or "the GPU has FP8, and a sample of the rows agrees"
        return _decided(session, not reason, f"the rule: {rule}")
    if session.config.target.fp8 and not scale.is_cached:
        _check_demanded(session, corpus, spec)
    return session


def assume_fp8(session: Session, spec: Spec, scale: Scale) -> Session:
    """Like `resolve_fp8`, for a dry run, which has no weights to try."""
    if session.config.target.fp8 != "auto":
        return session
    if session.resumed_run:
        return _decided(session, session.resumed_run.settings["target.fp8"], "the stored run")
    reason = _reason_not_to_try(session, spec, scale)
    return _decided(session, not reason, f"the rule: {reason or 'FP8, if a sample of the rows agrees at start-up'}")


def _decided(session: Session, fp8: bool, source: str) -> Session:
    return session.with_config(with_fp8(session.config, fp8, source))


def _reason_not_to_try(session: Session, spec: Spec, scale: Scale) -> str | None:
    if not device_of(session).has_fp8:
        return "the device has no FP8"
    if not session.backend.reader.loads_layers or session.config.target.shard:
        return "the target is sharded, or an engine runs it"
    if session.files.dtype_name(scale.devices.type) != "bfloat16":
        return "target.dtype is not bfloat16"
    return None if fits_with_fp8(session, spec, scale) else "both copies of the weights don't fit"


def _fault_of_trial(session: Session, corpus: Corpus, spec: Spec) -> str | None:
    found = _compare(session, corpus, spec)
    if isinstance(found, str):
        return found
    if not _is_close(found):
        return f"on a sample of the rows, {found}, against limits of {LEAST_AGREEMENT:.0%} and {MOST_ERROR:.0%}"
    logger.info("Training reads the target's states in FP8. On a sample of the rows, %s.", found)
    return None


def _check_demanded(session: Session, corpus: Corpus, spec: Spec) -> None:
    require(
        session.backend.reader.loads_layers and not session.config.target.shard,
        "target.fp8 is true, or was when the run began, which needs the whole target on each rank. Set "
        "target.fp8=false. For an engine, engine.args can ask for --quantization=fp8.",
    )
    found = _compare(session, corpus, spec)
    if isinstance(found, str) or found.error > _BROKEN_ERROR:
        raise UserError(f"The target can't be read in FP8: {found}. Set target.fp8=false.")
    level = logging.INFO if _is_close(found) else logging.WARNING
    advice = "" if _is_close(found) else " With target.fp8=auto, a new run would stay exact."
    logger.log(level, "Training reads the target's states in FP8. On a sample of the rows, %s.%s", found, advice)


def _is_close(found: Fidelity) -> bool:
    return found.agreement >= LEAST_AGREEMENT and found.error <= MOST_ERROR


@progress("comparing the target's FP8 pass with the exact one")
def _compare(session: Session, corpus: Corpus, spec: Spec) -> Fidelity | str:
    """Returns the worst that any rank found, or why the FP8 pass failed."""
    compare = session.backend.reader.fp8_comparison(corpus, spec.taps)
    try:
        with session.world.watchdog():
            own: Fidelity | str = compare()
    except UserError:
        raise
    except Exception as error:  # cuBLAS and Triton fail in many ways, and the exact pass needs neither's FP8.
        own = f"the FP8 pass failed with {type(error).__name__}: {one_line(error)}"
    results = session.world.gather(own)
    if failures := [result for result in results if isinstance(result, str)]:
        return failures[0]
    compared = [result for result in results if isinstance(result, Fidelity)]
    return Fidelity(min(one.agreement for one in compared), max(one.error for one in compared))
