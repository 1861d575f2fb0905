"""Keeps finished conversations through kills, and joins them into the output file."""

import json
import logging
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from megatron_ext.data.messages import Message, text_of
from megatron_ext.errors import UserError, require
from megatron_ext.files import differences, read_journal, read_json, remove, require_version, staging, write_json
from megatron_ext.generation.dialogue import SELF_WRITTEN, Dialogue

logger = logging.getLogger(__name__)

FORMAT_VERSION = 2
PROMPTS = "the prompts"


class Journal:
    """A folder beside the output. Each process appends to a file of its own, so a torn line is always a last one."""

    def __init__(self, output: Path) -> None:
        self.output = output
        self.folder = output.with_name(f"{output.name}.parts")
        self._mine = self.folder / f"{uuid.uuid4().hex}.jsonl"

    def claim(self, settings: dict[str, Any], dialogues: Callable[[], Iterable[Dialogue]]) -> None:
        """Refuses an output that was begun with other settings, or that isn't ours."""
        path = self.folder / "settings.json"
        if not path.exists():
            require(not self.output.exists(), f"{self.output} already exists. Choose another generate.output.")
        elif self.output.exists() or self._parts():
            stored = read_json(path)
            require_version(stored["version"], FORMAT_VERSION, path)
            if stored["version"] == 1:
                changed = self._changed_since_version_1(stored["settings"], settings, dialogues())
            else:
                changed = differences(stored["settings"], settings)
            require(not changed, f"{self.output} was begun otherwise: {changed}. Choose another generate.output.")
            if stored["version"] == FORMAT_VERSION or self.output.exists():
                return
            logger.warning("The answers so far have no token ids, so training will tokenise their text.")
        write_json(path, {"version": FORMAT_VERSION, "settings": settings})

    def _changed_since_version_1(
        self, stored: dict[str, Any], settings: dict[str, Any], dialogues: Iterable[Dialogue]
    ) -> str:
        """Its digest is of the prompts as they were read then, so the answered ones themselves are compared."""
        counts = [{PROMPTS: side[PROMPTS].partition(" ")[0]} for side in (stored, settings)]
        if changed := differences(stored | counts[0], {key: settings[key] for key in stored} | counts[1]):
            return changed
        rows = (
            row for path in ([self.output] if self.output.exists() else self._parts()) for row in read_journal(path)
        )
        asked = {row["index"]: (row.get("source"), _given_lines(row["messages"])) for row in rows}
        for dialogue in dialogues:
            source, lines = asked.get(dialogue.index, (None, set()))
            self_written = dialogue.needs_prompt and source == SELF_WRITTEN
            if not (self_written or lines <= _given_lines([*dialogue.messages, *dialogue.script])):
                return f"prompt {dialogue.index + 1} was another"
        return ""

    def finished(self) -> set[int]:
        return {row["index"] for part in self._parts() for row in read_journal(part)}

    def append(self, row: dict[str, Any]) -> None:
        with self._mine.open("ab") as part:
            part.write(json.dumps(row, ensure_ascii=False).encode(errors="backslashreplace") + b"\n")

    def publish(self) -> tuple[int, int]:
        """Writes the output in the prompts' order. Returns how many conversations it has, and how many are cut off."""
        written = cut_off = 0
        with staging(self.output) as staged, staged.open("wb") as output:
            for line in self._lines_in_order():
                row = json.loads(line)
                if row["messages"]:  # Or else it was abandoned, or the model wrote itself no prompt.
                    output.write(line)
                    written, cut_off = written + 1, cut_off + (row["finish_reason"] == "length")
        for part in self._parts():
            remove(part)
        if not written:
            remove(self.output)
            raise UserError("No prompt got an answer. The warnings above say why.")
        return written, cut_off

    def _lines_in_order(self) -> Iterator[bytes]:
        with ExitStack() as stack:
            places = {}
            for part in (stack.enter_context(path.open("rb")) for path in self._parts()):
                while (line := part.readline()).endswith(b"\n"):
                    places[json.loads(line)["index"]] = part, part.tell() - len(line)
            for _, (part, offset) in sorted(places.items()):
                part.seek(offset)
                yield part.readline()

    def _parts(self) -> list[Path]:
        return sorted(self.folder.glob("*.jsonl"))


def _given_lines(messages: list[Message]) -> set[int]:
    given = (text_of(message["content"] or "") for message in messages if message["role"] != "assistant")
    return {hash(line) for text in given for line in text.splitlines() if line}
