"""Sorts the unread calls of the logs, and those that were kept, into a new attempt's samples."""

import logging
import sqlite3
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path

from megatron_ext.data.corpus.held_out import draw_of
from megatron_ext.data.reading import omissions
from megatron_ext.data.reading.calls import Call, read_call
from megatron_ext.data.reading.records import BadRecord, Record
from megatron_ext.data.reading.shapes import FAILED_REQUEST, models_of
from megatron_ext.data.reading.skipped import Skipped
from megatron_ext.data.reading.sources import read_sources
from megatron_ext.errors import UserError, require
from megatron_ext.evaluation.prompts import prompt_of
from megatron_ext.files import digest, staging
from megatron_ext.generation.sampling import default_temperature
from megatron_ext.parallel.world import Poll
from megatron_ext.refresh.home import Home
from megatron_ext.refresh.ledger import Attempt, Memory
from megatron_ext.refresh.logs import Logs
from megatron_ext.refresh.samples import GENERATED, KINDS, SAMPLES, Kind, Sample, Sampler, has_samples, read_calls
from megatron_ext.refresh.steps import Step, log_sources, reading_digest, settings_digest, target_sign
from megatron_ext.run.data_limits import LONGEST_LIMIT
from megatron_ext.run.session import Session

logger = logging.getLogger(__name__)

_MOST_HELD_OUT = 1024


@dataclass
class _Tally:
    """What the unread records were."""

    skipped: Skipped
    records: Counter[str] = field(default_factory=Counter)
    """By file, as is `broken`."""
    broken: Counter[str] = field(default_factory=Counter)
    taken: int = 0
    models: Counter[str] = field(default_factory=Counter)
    """Of the answers that are taken as the target's."""
    other_models: Counter[str] = field(default_factory=Counter)
    ignored: dict[str, int] = field(default_factory=dict)


class Intake:
    """The start of an attempt. For one rank."""

    def __init__(self, session: Session, home: Home, last: Attempt | None, step: Step) -> None:
        self._session, self._config, self._home, self._last = session, session.config, home, last
        self._is_again = step is Step.AGAIN
        self._carries_on = bool(last and self._is_again and self._can_carry(last))
        self._before = self._memory_before(last) if last else Memory()
        self._has_new_target = self._before.is_of_another_target(session.target_digest)
        self._default_temperature = default_temperature(session.files.folder)
        self._tally = _Tally(Skipped(self._config.data.on_bad_record))

    def take(self, poll: Poll) -> Attempt:
        """Writes the samples. The attempt counts once the home has begun it."""
        config, number = self._config, self._last.number + 1 if self._last else 1
        logs = Logs((self._last.after if self._last and self._carries_on else self._before).marks, self._home.no_logs)
        try:
            with closing(Sampler({sample: self._limit(sample) for sample in SAMPLES})) as sampler:
                for calls in (self._kept(), self._unread(logs, poll)):
                    for sample, call in calls:
                        sampler.add(sample, call)
                counts, most_new = self._write(sampler, self._home.text_of(number))
        except sqlite3.OperationalError as error:
            raise UserError(f"The logs can't be sampled: {error}. Set TMPDIR to a folder with more room.") from error
        tally = self._tally
        counts |= {"broken": tally.broken.total(), "other_models": tally.other_models.total()}
        after = Memory(logs.marks, self._session.target_digest, self._models(), most_new)
        digests = settings_digest(config), reading_digest(config), target_sign(config)
        attempt = Attempt(number, self._home.served, *digests, self._before, after, counts)
        if cause := self._fault():
            attempt.refuse("bad_logs", cause)
        return attempt

    def _memory_before(self, last: Attempt) -> Memory:
        if not self._is_again:
            return last.after
        # After bad logs, another target.name is the user's mend. Otherwise it is a successor.
        if last.after.target_digest != self._session.target_digest and last.obstacle != "bad_logs":
            return replace(last.before, target_digest=last.after.target_digest, models=last.after.models)
        return last.before

    def _can_carry(self, last: Attempt) -> bool:
        """Whether its new samples stand for the logs that it read. If not, those are read again."""
        is_whole = has_samples(self._home.text_of(last.number))
        return is_whole and last.obstacle != "bad_logs" and last.reading == reading_digest(self._config)

    def _limit(self, sample: Sample) -> int:
        if sample.kind == "held_out":
            return _MOST_HELD_OUT
        return self._config.refresh.max_new if sample.age == "new" else self._config.refresh.max_old

    def _kept(self) -> Iterator[tuple[Sample, Call]]:
        """The calls of the attempt before, but for those that another target or template can't take."""
        if not (last := self._last):
            return
        is_stale = last.after.target_digest != self._session.target_digest
        refused: Counter[str] = Counter()
        for sample, call in self._stored(last):
            try:
                kind = self._kind_of_kept(sample, call, is_stale)
            except BadRecord as error:
                refused[str(error)] += 1
                continue
            yield sample._replace(kind=kind), call
        if refused:
            ((cause, _),) = refused.most_common(1)
            logger.warning(
                "Left out %d kept calls that the target can't take now. Most often, %s.", refused.total(), cause
            )

    def _stored(self, last: Attempt) -> Iterator[tuple[Sample, Call]]:
        """With the age that each has now. A prompt that the target has since answered comes with that answer."""
        folder = self._home.text_of(last.number)
        files = {sample.path(folder): sample for sample in SAMPLES}
        if not (self._carries_on if self._is_again else last.obstacle != "bad_logs"):
            files = {path: sample for path, sample in files.items() if sample.age == "old"}
        answered = set()
        if not self._is_again:
            files = {path: sample._replace(age="old") for path, sample in files.items()}
            answered = set(map(_questions, read_calls(folder / GENERATED)))
            files[folder / GENERATED] = Sample("old", "answers")
        for path, sample in files.items():
            for call in read_calls(path):
                if sample.kind != "prompts" or _questions(call) not in answered:
                    yield sample, call

    def _kind_of_kept(self, sample: Sample, call: Call, is_stale: bool) -> Kind:
        is_newly_held_out = sample.age == "new" and self._is_held_out(call)  # data.held_out may have been raised.
        if sample.kind == "held_out" or is_newly_held_out:
            return self._checked("held_out", call)
        return self._checked("prompts", call) if is_stale else sample.kind

    def _is_held_out(self, call: Call) -> bool:
        return draw_of(call.conversation) < self._config.data.held_out

    def _unread(self, logs: Logs, poll: Poll) -> Iterator[tuple[Sample, Call]]:
        config, tally = self._config, self._tally
        answered = len(config.data.train_sources())
        for source, record in read_sources(log_sources(config), config.data.max_record_chars, poll, logs.unread):
            file = record.where.rpartition(", ")[0] or record.where
            tally.records[file] += 1
            notes: set[str] = set()
            try:
                call = read_call(record, notes, config.data.image_rules, self._default_temperature)
                kind = None if FAILED_REQUEST in notes else self._kind(record, call, is_prompt=source >= answered)
            except BadRecord as error:
                tally.skipped.add(record, error)
                tally.broken[file] += 1
                continue
            omissions.tally(tally.ignored, notes)
            if kind:
                tally.taken += 1
                yield Sample("new", kind), call
        self._log_omissions()

    def _kind(self, record: Record, call: Call, is_prompt: bool) -> Kind | None:
        """None for a call that another model answered."""
        names, known = models_of(record), set(self._before.models)
        is_predecessors = self._has_new_target and names <= known
        is_to_answer = is_prompt or is_predecessors or not call.has_answer
        if not is_to_answer:
            wanted = set(self._config.data.models()) or (set() if self._has_new_target else known)
            if wanted and not names <= wanted:
                self._tally.other_models.update(names)
                return None
            self._tally.models.update(names)
        if self._is_held_out(call):
            return self._checked("held_out", call)
        return self._checked("prompts", call) if is_to_answer else "answers"

    def _checked(self, kind: Kind, call: Call) -> Kind:
        """Raises now what the gate or the generation would, where it would stop the refresh."""
        if kind == "held_out":
            prompt_of(self._session.chat, call.conversation, last=True)
        elif not self._can_be_answered(call):
            raise BadRecord("the target has to answer it, and it has no prompt that leaves room for an answer")
        return kind

    def _can_be_answered(self, call: Call) -> bool:
        config, chat = self._config, self._session.chat
        longest = LONGEST_LIMIT if config.is_open("data.max_length") else config.data.max_length
        is_asked = any(message["role"] == "user" for message in call.conversation.messages)
        return is_asked and len(chat.prompt(call.conversation, last=True)) < min(longest, chat.context_length)

    def _write(self, sampler: Sampler, folder: Path) -> tuple[dict[str, int], dict[str, int]]:
        """Returns each sample's size, and the most new calls that any attempt has had."""
        counts = {str(new): sampler.keep(new, self._limit(new)) for new in (Sample("new", kind) for kind in KINDS)}
        now = {"trained": counts["new_answers"] + counts["new_prompts"], "held_out": counts["new_held_out"]}
        most = {use: max(count, self._before.most_new.get(use, 0)) for use, count in now.items()}
        for old in (Sample("old", kind) for kind in KINDS):
            counts[str(old)] = sampler.keep(old, most["held_out" if old.kind == "held_out" else "trained"])
        with staging(folder) as staged:
            staged.mkdir(0o700)
            for sample in SAMPLES:
                sampler.write(sample, staged)
        return counts, most

    def _models(self) -> list[str]:
        """The target's names from now on. A new target that the logs give no new name has its predecessor's."""
        carried = self._last.after.models if self._last and self._carries_on else self._before.models
        found, wanted = self._tally.models, self._config.data.models()
        require(
            wanted or len(found) <= 1 or set(found) <= set(carried),
            f"The logs have answers by several models: {omissions.counted(found)}. Set data.model to the target's "
            "name there, or to a list of its names.",
        )
        return sorted({*found, *wanted}) or carried

    def _fault(self) -> str | None:
        """Why these logs must not be learned from."""
        tally = self._tally
        # One good file is enough, since a folder of logs often holds a server's plain log too.
        has_good_file = any(2 * tally.broken[file] <= count for file, count in tally.records.items())
        if tally.broken and not (has_good_file or self._carries_on):
            return (
                f"the new logs are corrupt: {tally.broken.total():,} of {tally.records.total():,} records are broken, "
                f"beginning with {tally.skipped.first}. Mend them, and they are read again"
            )
        if tally.other_models and not (tally.taken or self._carries_on):
            ours = ", ".join(self._config.data.models() or self._before.models)
            return (
                f"the new logs are foreign: their answers are by {omissions.counted(tally.other_models)}, and the "
                f"target's name is {ours}. If the target has a new name, set data.model to it, and if it is another "
                "model now, set target.name"
            )
        return None

    def _log_omissions(self) -> None:
        tally = self._tally
        logger.info("The logs have %d new records.", tally.records.total())
        tally.skipped.warn()
        if tally.other_models:
            logger.warning("Left out the answers of other models: %s.", omissions.counted(tally.other_models))
        for line in omissions.describe(tally.ignored, []):
            logger.warning("%s", line)


def _questions(call: Call) -> str:
    """What a prompt has in common with the target's answer to it."""
    return digest([message["content"] for message in call.conversation.messages if message["role"] != "assistant"])
