"""Works out what a new attempt inherits from the previous one: its calls, and its position in the logs."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from megatron_ext.config import Config
from megatron_ext.data.reading.calls import Call
from megatron_ext.files import digest
from megatron_ext.refresh.home import Home
from megatron_ext.refresh.ledger import Attempt, Memory
from megatron_ext.refresh.samples import GENERATED, KINDS, Age, Sample, is_intact, read_calls
from megatron_ext.refresh.steps import Step, answering_digest, meaning_digest, reading_digest, settings_digest


class Inheritance:
    """The state that a new attempt inherits from the previous one. A home's first attempt inherits nothing."""

    def __init__(self, config: Config, home: Home, last: Attempt | None, step: Step, target_digest: str) -> None:
        self.before = Memory()
        """The state from before any of the new attempt's new calls were read."""
        self.so_far = Memory()
        """The state now. The attempt continues reading from these marks."""
        self.is_stale = bool(last and last.after.target_digest != target_digest)
        """True if the calls were answered by an earlier target."""
        self.may_end_otherwise = False
        """True if an attempt on only the inherited calls might get further than the last one did."""
        self.is_checked = bool(last and (last.is_checked or last.obstacle == "too_few"))
        """True if the calls that are still new have been verified as the target's."""
        self._config, self._home, self._last = config, home, last
        self._ages: dict[Age, Age] = {"old": "old"}
        """Maps the age of each inherited sample in the last attempt to the age that its calls have now."""
        if last and step is Step.AGAIN:
            self._try_again(last)
        elif last:
            self.before = self.so_far = last.after
            if last.obstacle != "bad_logs":
                self._ages["new"] = "old"
            elif last.is_checked:  # These calls were waiting when the bad logs arrived.
                self._ages["new"] = "new"

    def calls(self) -> Iterator[tuple[Sample, Call]]:
        """Yields each inherited call with its sample, by its age now.

        A prompt that has since been answered comes with its answer.
        """
        if not (last := self._last):
            return
        folder, answers = self._home.text_of(last.number), self._answers(last)
        answered = set(map(_questions, read_calls(answers))) if answers else set()
        asked: dict[str, Age] = {}
        for stored, age in self._ages.items():
            for kind in KINDS:
                for call in read_calls(Sample(stored, kind).path(folder)):
                    if kind == "prompts" and (questions := _questions(call)) in answered:
                        asked[questions] = age
                    else:
                        yield Sample(age, kind), call
        for call in read_calls(answers) if answers else []:
            if (questions := _questions(call)) in asked:  # Otherwise its prompt was purged.
                yield Sample(asked[questions], "answers"), call

    def _try_again(self, last: Attempt) -> None:
        """Keeps the last attempt's calls as new.

        The logs are read again only if its samples can't be used in their place.
        """
        self.before, self.so_far = last.before, last.after
        # After bad logs, a different target.name is the user's correction. Otherwise it names a new target.
        if self.is_stale and last.obstacle != "bad_logs":
            self.before = replace(last.before, target_digest=last.after.target_digest, models=last.after.models)
        has_foreign_calls = last.obstacle == "bad_logs" and not last.is_checked  # Version 1 left them in its samples.
        is_purged = not is_intact(self._home.text_of(last.number), last.counts)
        if is_purged:  # Reading the logs again, now or later, would bring the text back.
            self.before = replace(self.before, marks=last.after.marks)
        if (has_foreign_calls or self._is_misread(last)) and not is_purged:
            self.so_far = self.before
        elif not has_foreign_calls:
            self._ages["new"] = "new"
        has_same_settings = last.settings == settings_digest(self._config)
        self.may_end_otherwise = last.state != "closed" or self.is_stale or not has_same_settings

    def _is_misread(self, last: Attempt) -> bool:
        """Returns whether the current settings give different calls for the records that the last attempt read."""
        if last.reading == reading_digest(self._config):
            return False
        wanted = set(self._config.data.models())
        took_another_model = bool(wanted) and not set(last.after.models) <= wanted
        has_other_meaning = last.meaning != meaning_digest(self._config)
        return (took_another_model and not (self.is_stale or last.obstacle)) or has_other_meaning

    def _answers(self, last: Attempt) -> Path | None:
        """Returns the file of the target's answers to the last attempt's prompts, or None if they must be generated
        again.
        """
        if self.may_end_otherwise and last.answering != answering_digest(self._config):
            return None
        in_its_run = self._home.run_of(last.number) / self._config.generated_file.name
        files = [self._home.text_of(last.number) / GENERATED, in_its_run]
        return next(filter(Path.exists, files), None)


def _questions(call: Call) -> str:
    """Returns a digest of the non-assistant messages, which a prompt keeps after it is answered."""
    return digest([message["content"] for message in call.conversation.messages if message["role"] != "assistant"])
