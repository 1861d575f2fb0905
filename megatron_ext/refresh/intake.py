"""Sorts the logs' unread calls, and the calls kept from earlier attempts, into a new attempt's samples."""

import logging
import sqlite3
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

from megatron_ext.data.corpus.split import Beginnings, beginnings_of, dialogue_places
from megatron_ext.data.reading.calls import Call
from megatron_ext.data.reading.records import BadRecord, Record
from megatron_ext.data.reading.shapes import parse
from megatron_ext.data.reading.sources import read_sources
from megatron_ext.errors import UserError
from megatron_ext.evaluation.prompts import prompt_of
from megatron_ext.evaluation.trained_prompts import TrainedPrompts
from megatron_ext.files import staging
from megatron_ext.generation.sampling import default_temperature
from megatron_ext.monitoring.progress import progress
from megatron_ext.parallel.world import Poll
from megatron_ext.refresh import steps
from megatron_ext.refresh.home import Home
from megatron_ext.refresh.inheritance import Inheritance
from megatron_ext.refresh.ledger import Attempt, Memory
from megatron_ext.refresh.logs import Logs
from megatron_ext.refresh.news import log_sources
from megatron_ext.refresh.origins import CHECKED, INHERITED, Origins
from megatron_ext.refresh.samples import KINDS, SAMPLES, Kind, Sample, Sampler
from megatron_ext.refresh.sides import Sides, settle_samples
from megatron_ext.refresh.sorting import ModelNames, Sorter
from megatron_ext.run.session import Session
from megatron_ext.settings.data import LONGEST_LIMIT

logger = logging.getLogger(__name__)

_MOST_HELD_OUT = 1024


class Intake:
    """Prepares a new attempt's samples. Only one rank does this."""

    def __init__(
        self, session: Session, home: Home, last: Attempt | None, step: steps.Step, seen: TrainedPrompts
    ) -> None:
        """`seen` holds the prompts that the served draft was trained on."""
        self._session, self._config, self._home, self._last, self._seen = session, session.config, home, last, seen
        self._inherited = Inheritance(self._config, home, last, step, session.target_digest)
        self._sides = Sides.read(home.sides, self._config.data.held_out)

    @progress("reading and sampling the logs")
    def take(self, poll: Poll) -> Attempt:
        """Writes the samples, and returns the attempt. It takes effect only once it is passed to `Home.begin`."""
        config, inherited, number = self._config, self._inherited, self._last.number + 1 if self._last else 1
        self._survey(poll)
        logs = self._logs()
        sorter = Sorter(config, logs, self._model_names(), default_temperature(self._session.files.folder))
        try:
            with closing(Sampler({sample: self._limit(sample) for sample in SAMPLES}, self._sides)) as sampler:
                has_kept_new = self._add_kept(sampler)
                for kind, call, origin in sorter.calls(self._unread(logs, poll), self._kind):
                    sampler.add(Sample("new", kind), call, origin)
                counts, most_new = self._write(sampler, logs, self._home.text_of(number))
        except sqlite3.OperationalError as error:
            raise UserError(f"The logs can't be sampled: {error}. Set TMPDIR to a folder with more room.") from error
        self._home.note_read(logs.sizes)
        after = Memory(logs.marks, self._session.target_digest, sorter.models(inherited.so_far.models), most_new)
        digests = steps.settings_digest(config), steps.reading_digest(config), steps.target_sign(config)
        attempt = Attempt(number, self._home.served, *digests, inherited.before, after, counts | sorter.counts())
        attempt.meaning, attempt.answering = steps.meaning_digest(config), steps.answering_digest(config)
        if (cause := sorter.fault()) and not (has_kept_new and inherited.may_end_otherwise):
            attempt.refuse("bad_logs", cause)
            attempt.is_checked = True  # Its only calls are those that were already waiting.
        return attempt

    def _logs(self) -> Logs:
        return Logs(self._inherited.so_far.marks, self._home.no_logs, steps.rules_digest(self._config))

    def _unread(self, logs: Logs, poll: Poll) -> Iterator[tuple[int, Record]]:
        return read_sources(log_sources(self._config), self._config.data.max_record_chars, poll, logs.unread)

    def _survey(self, poll: Poll) -> None:
        """Takes a first pass over the calls, to find the openings that many of them share."""

        def beginnings() -> Iterator[Beginnings]:
            for _, call in self._inherited.calls():
                yield beginnings_of(call.conversation)
            for _, record in self._unread(self._logs(), poll):
                with suppress(BadRecord):  # The second pass counts it.
                    yield beginnings_of(parse(record, set(), self._config.data.image_rules))

        self._sides.survey(beginnings())
        if (last := self._last) and not self._home.sides.exists():  # Version 1 of a home kept no sides.
            used = [sample for sample in SAMPLES if sample.age == "old" or not last.obstacle]
            settle_samples(self._sides, self._home.text_of(last.number), used)
        self._sides.write(self._home.sides)

    def _model_names(self) -> ModelNames:
        before, given = self._inherited.before, set(self._config.data.models())
        if before.is_of_another_target(self._session.target_digest):
            return ModelNames(given, predecessors=set(before.models))
        return ModelNames(given or set(self._inherited.so_far.models), predecessors=None)

    def _limit(self, sample: Sample) -> int:
        if sample.kind == "held_out":
            return _MOST_HELD_OUT
        return self._config.refresh.max_old if sample.age == "old" else self._config.refresh.max_new

    def _add_kept(self, sampler: Sampler) -> bool:
        """Adds the inherited calls, except any that the target can't take now.

        Returns whether any of them is still new.
        """
        refused, has_new = Counter[str](), False
        origin = CHECKED if self._inherited.is_checked else INHERITED
        for sample, call in self._inherited.calls():
            try:
                sampler.add(sample._replace(kind=self._kind_of_kept(sample, call)), call, origin)
                has_new |= sample.age == "new"
            except BadRecord as error:
                refused[str(error)] += 1
        if refused:
            ((cause, _),) = refused.most_common(1)
            logger.warning(
                "Left out %d kept calls that the target can't take now. Most often, %s.", refused.total(), cause
            )
        return has_new

    def _kind_of_kept(self, sample: Sample, call: Call) -> Kind:
        """Returns the kind of an inherited call.

        One that has only waited is not yet fixed as trained or held out, and one that stops being held out may have any
        model's answer.
        """
        if sample.age != "old":
            return self._kind(call, is_to_answer=sample.kind != "answers" or self._inherited.is_stale)
        if sample.kind == "held_out":
            prompt_of(self._session.chat, call.conversation, last=True)
            return "held_out"
        return self._as_prompt(call) if self._inherited.is_stale else sample.kind

    def _kind(self, call: Call, is_to_answer: bool) -> Kind:
        """Returns the kind of a new call.

        It raises `BadRecord` now for a call that would later fail in the gate or in generation, and so stop the
        refresh.
        """
        beginnings = beginnings_of(call.conversation)
        if self._sides.holds_out(beginnings) and not self._was_trained_on(call, self._sides.depth(beginnings)):
            return "held_out"
        return self._as_prompt(call) if is_to_answer else "answers"

    def _was_trained_on(self, call: Call, depth: int) -> bool:
        """Returns whether the served draft was trained on the call, or on its conversation's first prompt after `depth`
        messages.

        `Sides` alone can't tell, since it doesn't know what a starting draft or an earlier release's home was trained
        on.
        """
        chat, conversation = self._session.chat, call.conversation
        own_prompt, messages = prompt_of(chat, conversation, last=True), conversation.messages
        if not messages or not conversation.templated:
            return own_prompt.key in self._seen
        own_turns = dialogue_places(conversation)[depth:]
        asked = next((place for place in own_turns if messages[place]["role"] != "assistant"), None)
        if asked is None:  # The prompt is only a common opening.
            return False
        answer = next((place for place in own_turns if place > asked and messages[place]["role"] == "assistant"), None)
        first_prompt = prompt_of(chat, replace(conversation, messages=messages[:answer]), last=True)
        return own_prompt.key in self._seen or first_prompt.key in self._seen

    def _as_prompt(self, call: Call) -> Kind:
        config, chat = self._config, self._session.chat
        longest = min(
            LONGEST_LIMIT if config.is_open("data.max_length") else config.data.max_length, chat.context_length
        )
        is_asked = any(message["role"] == "user" for message in call.conversation.messages)
        if not is_asked or len(chat.prompt(call.conversation, last=True)) >= longest:
            raise BadRecord("the target has to answer it, and it has no prompt that leaves room for an answer")
        return "prompts"

    def _write(self, sampler: Sampler, logs: Logs, folder: Path) -> tuple[dict[str, int], dict[str, int]]:
        """Writes the samples. Returns each one's size, and the most new calls that any attempt has had."""
        counts = {str(new): sampler.keep(new, self._limit(new)) for new in (Sample("new", kind) for kind in KINDS)}
        now = {"trained": counts["new_answers"] + counts["new_prompts"], "held_out": counts["new_held_out"]}
        most = {use: max(count, self._inherited.before.most_new.get(use, 0)) for use, count in now.items()}
        for old in (Sample("old", kind) for kind in KINDS):
            counts[str(old)] = sampler.keep(old, most["held_out" if old.kind == "held_out" else "trained"])
        origins = Origins({str(sample): sampler.origins(sample) for sample in SAMPLES if sample.age == "new"})
        for path, marks in logs.if_left_out():
            origins.names.append(str(path))
            origins.marks.append(marks)
        with staging(folder) as staged:
            staged.mkdir(0o700)
            origins.write(staged)
            for sample in SAMPLES:
                sampler.write(sample, staged)
        return counts, most
