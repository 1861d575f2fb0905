"""Decides what a run of `refresh` has to do. It needs no torch, so that a run with nothing to do ends at once."""

import os
import time
from enum import Enum, auto
from pathlib import Path

from megatron_ext.config import Config
from megatron_ext.errors import UserError, require
from megatron_ext.files import digest
from megatron_ext.refresh.home import Home, new_outcome
from megatron_ext.refresh.ledger import Attempt, Ledger, Outcome
from megatron_ext.refresh.logs import Logs
from megatron_ext.refresh.news import has_news, log_sources
from megatron_ext.refresh.samples import is_intact

_ABANDONED_AFTER_S = 24 * 3600
"""The time after which an unfinished attempt is dropped for newer logs. A requeued job is back sooner than this."""
_SHAPING = ("target", "data", "generate", "draft", "train", "optimizer", "precision", "eval")
_NOT_SHAPING: tuple[str, ...] = ("train.exit_after_steps", "train.exit_margin_s", "data.workers", "data.cache_dir")
_NOT_SHAPING += ("draft.path", "eval.by_file")
_COUNTED_IF_OPEN = ("eval.max_new_tokens",)
"""Stored digests have these keys, whose placeholders were once their defaults."""
_READING: tuple[str, ...] = ("data.fields", "data.model", "data.max_record_chars", "data.on_bad_record")
_READING += ("data.image_folders", "data.image_hosts", "data.max_image_bytes", "data.max_image_pixels")
_SAMPLING = ("max_new_tokens", "temperature", "top_p", "top_k", "min_p", "repetition_penalty")
_PROMPTING = ("data.chat_template", "data.template_args", "data.processor_args", "data.max_length")
_HOW_TO_LOG = (
    "Start vLLM with `megatron-eagle serve` and this output_dir, or give other logs as data.train. SGLang writes them "
    "with --log-requests --log-requests-level 3 --log-requests-format json --log-requests-target FOLDER."
)


class Step(Enum):
    """The next step, given the latest attempt."""

    NOTHING = auto()
    RESUME = auto()
    AGAIN = auto()
    """Start a new attempt, in which the last one's calls are still new."""
    NEXT = auto()
    """Start a new attempt, in which the last one's calls are old."""


def next_step(config: Config, home: Home, ledger: Ledger, target_digest: str | None = None) -> Step:
    """Returns the next step. Without `target_digest`, a change of target is detected only by its name and its files'
    dates.
    """
    require_same_start(config, home, ledger)
    if config.data.train == str(home.logs):  # Nothing may have been logged yet, or all of it purged.
        home.logs.mkdir(0o700, exist_ok=True)
    last = ledger.attempt
    if last is None:
        places = ", ".join(source.path for source in log_sources(config))
        logs = Logs([], home.no_logs)
        if not has_news(config, logs):
            require(not logs.unreadable, logs.describe_unreadable())
            raise UserError(f"There are no records in {places}. {_HOW_TO_LOG}")
        return Step.NEXT
    has_same_settings = last.settings == settings_digest(config)
    has_same_target = target_digest == last.after.target_digest if target_digest else last.target == target_sign(config)
    if last.state != "closed":
        can_resume = has_same_settings and has_same_target and last.served == home.served
        if not (can_resume and is_intact(home.text_of(last.number), last.counts)):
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


def start_digests(path: str) -> list[str]:
    """Returns digests that identify a `draft.path`, which may no longer exist when it is given again."""
    return [digest(path), digest(os.path.abspath(Path(path).expanduser()))]  # noqa: PTH100


def settings_digest(config: Config) -> str:
    """Returns a digest of the settings that affect the draft.

    It omits the logs' paths, since a script may name each week's.
    """
    values = config.as_dict()
    flat = {f"{section}.{key}": value for section in _SHAPING for key, value in values[section].items()}
    flat |= {key: bool(flat[key]) for key in ("data.train", "generate.prompts")}
    counted = [key for key in flat if key not in _NOT_SHAPING and (key in _COUNTED_IF_OPEN or not config.is_open(key))]
    return digest([(key, flat[key]) for key in counted])


def reading_digest(config: Config) -> str:
    return digest([bool(config.data.train), bool(config.generate.prompts), *map(config.get, _READING)])


def meaning_digest(config: Config) -> str:
    """Returns a digest of the settings that decide which call a record gives."""
    return digest([bool(config.data.train), bool(config.generate.prompts), config.data.fields])


def rules_digest(config: Config) -> str:
    """Returns a digest of the settings that can cause a record to be left out."""
    keys = [*_READING, *_PROMPTING, "data.max_record_pixels"]
    fields = {digest(source.fields) for source in log_sources(config)}
    values = [config.get(key) for key in keys if key != "data.on_bad_record"]
    return digest([meaning_digest(config), target_sign(config), values, sorted(fields)])


def answering_digest(config: Config) -> str:
    """Returns a digest of the settings with which the target answers a prompt."""
    return digest([*map(config.get, _PROMPTING), *(getattr(config.generate, key) for key in _SAMPLING)])


def target_sign(config: Config) -> str:
    files = sorted(filter(Path.is_file, Path(str(config.target.name)).expanduser().glob("*")))
    dates = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    return digest([config.target.name, config.target.revision, dates])


def require_same_start(config: Config, home: Home, ledger: Ledger) -> None:
    """Refuses a `draft.path` other than the one that the home started from.

    A weekly command may keep that of its first week.
    """
    given = config.draft.path
    if not given or not ledger.versions or Path(given).expanduser().resolve() == home.current.resolve():
        return
    source = next(outcome["source"] for outcome in ledger.history if outcome["source"])
    is_same = set(start_digests(given)) & set(ledger.start) if ledger.start else Path(given).name == Path(source).name
    require(
        is_same,
        f"draft.path={given} can only begin a home. {home.path} began from {source}, and goes on from its current "
        "version. Leave draft.path out, or choose a new output_dir to start from that draft.",
    )


def _has_news(config: Config, home: Home, ledger: Ledger, last: Attempt) -> bool:
    logs = Logs(last.after.marks, home.no_logs, rules_digest(config))
    if has_news(config, logs, last.after.models):
        return True
    require(not logs.unreadable or last.state != "closed", logs.describe_unreadable())
    if logs.marks != last.after.marks:  # Files were rotated. Storing the new marks saves reading them again.
        last.after.marks = logs.marks
        ledger.write(home.ledger)
    return False
