"""What a call of `refresh` has to do. It needs no torch, so that a call with nothing to do ends at once."""

import time
from enum import Enum, auto
from pathlib import Path

from megatron_ext.config import Config
from megatron_ext.data.config import Source
from megatron_ext.errors import require
from megatron_ext.files import digest
from megatron_ext.refresh.home import Home, new_outcome
from megatron_ext.refresh.ledger import Attempt, Ledger, Outcome
from megatron_ext.refresh.logs import Logs
from megatron_ext.refresh.samples import has_samples

_ABANDONED_AFTER_S = 24 * 3600
"""A requeued job is back sooner. After that, newer logs are worth more than the steps that were taken."""
_SHAPING = ("target", "data", "generate", "draft", "train", "optimizer", "precision", "eval")
_NOT_SHAPING = ("train.exit_after_steps", "train.exit_margin_s", "data.workers", "data.cache_dir", "draft.path")
_READING: tuple[str, ...] = (
    "data.fields",
    "data.model",
    "data.max_record_chars",
    "data.on_bad_record",
)
_READING += ("data.image_folders", "data.image_hosts", "data.max_image_bytes", "data.max_image_pixels")


class Step(Enum):
    """What to do with the latest attempt."""

    NOTHING = auto()
    RESUME = auto()
    AGAIN = auto()
    """Its calls are still new."""
    NEXT = auto()
    """Its calls are now old."""


def next_step(config: Config, home: Home, ledger: Ledger, target_digest: str | None = None) -> Step:
    """Without the target's digest, a change of target shows only in its name and its files' dates."""
    last = ledger.attempt
    if last is None:
        places = ", ".join(source.path for source in log_sources(config))
        require(
            _has_unread(config, Logs([], home.no_logs)), f"There are no records in {places}. Name the logs' folder."
        )
        return Step.NEXT
    has_same_settings = last.settings == settings_digest(config)
    has_same_target = target_digest == last.after.target_digest if target_digest else last.target == target_sign(config)
    if last.state != "closed":
        can_resume = has_same_settings and has_same_target and last.served == home.served
        if not (can_resume and has_samples(home.text_of(last.number))):
            return Step.AGAIN
        is_abandoned = last.state == "failed" or time.time() - home.ledger.stat().st_mtime > _ABANDONED_AFTER_S
        return Step.AGAIN if is_abandoned and _has_news(config, home, ledger, last) else Step.RESUME
    if not (last.is_promoted or has_same_settings):
        return Step.AGAIN
    if has_same_target and not _has_news(config, home, ledger, last):
        return Step.NOTHING
    return Step.AGAIN if last.obstacle == "too_few" else Step.NEXT


def nothing_new(home: Home) -> Outcome:
    return new_outcome("nothing new", before=home.served, after=home.served)


def log_sources(config: Config) -> list[Source]:
    return [*config.data.train_sources(), *config.prompt_sources()]


def settings_digest(config: Config) -> str:
    """Where the logs are is no part of it, since a script may name each week's."""
    values = config.as_dict()
    flat = {f"{section}.{key}": value for section in _SHAPING for key, value in values[section].items()}
    flat |= {key: bool(flat[key]) for key in ("data.train", "generate.prompts")}
    return digest([(key, value) for key, value in flat.items() if key not in _NOT_SHAPING and not config.is_open(key)])


def reading_digest(config: Config) -> str:
    return digest([bool(config.data.train), bool(config.generate.prompts), *map(config.get, _READING)])


def target_sign(config: Config) -> str:
    files = sorted(filter(Path.is_file, Path(str(config.target.name)).expanduser().glob("*")))
    dates = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    return digest([config.target.name, config.target.revision, dates])


def _has_news(config: Config, home: Home, ledger: Ledger, last: Attempt) -> bool:
    logs = Logs(last.after.marks, home.no_logs)
    if _has_unread(config, logs):
        return True
    if logs.marks != last.after.marks:  # Files were rotated, and needn't be read again to tell that.
        last.after.marks = logs.marks
        ledger.write(home.ledger)
    return False


def _has_unread(config: Config, logs: Logs) -> bool:
    return any(next(logs.unread(source, config.data.max_record_chars), None) for source in log_sources(config))
