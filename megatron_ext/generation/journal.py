"""Keeps finished conversations through kills, and joins them into the output file."""

import json
import logging
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import numpy as np

from megatron_ext.data.messages import Message, text_of
from megatron_ext.errors import UserError, require
from megatron_ext.files import (
    content_digest,
    differences,
    digest,
    file_digest,
    read_sealed,
    remove,
    require_version,
    sealed_line,
    staging,
    unsealed_line,
    write_sealed,
)
from megatron_ext.generation.dialogue import SELF_WRITTEN, Dialogue

logger = logging.getLogger(__name__)

FORMAT_VERSION = 3
_SEALED = ".answers"
"""Of a part whose lines have checksums. Any other part is JSON Lines, as the output is."""
PROMPTS = "the prompts"
REVISION, WEIGHTS = "target.revision", "the target's weights"


@dataclass
class _Claim:
    """What `settings.json` holds."""

    version: int
    settings: dict[str, Any]
    model: dict[str, Any] = field(default_factory=dict)
    """What is known of the model. A server's weights may not be, so a key counts only where both sides have it."""
    runs: list[str] = field(default_factory=list)
    """Every `output_dir` that has used the output."""
    written: int = 0
    """The conversations in the output."""
    digests: list[str] = field(default_factory=list)
    """What the output's may be. There are two while one output replaces another."""


class Journal:
    """A folder beside the output. Each process appends to a file of its own, so a torn line is always a last one."""

    def __init__(self, output: Path, memo: Path) -> None:
        """`memo` is for `content_digest`."""
        self.output, self._memo = output, memo
        self.folder = output.with_name(f"{output.name}.parts")
        self._mine, self._claim_file = self.folder / f"{uuid.uuid4().hex}{_SEALED}", self.folder / "settings.json"

    def claim(
        self, settings: dict[str, Any], model: dict[str, Any], run: Path, dialogues: Callable[[], Iterable[Dialogue]]
    ) -> None:
        """Refuses an output that was begun with other settings or another model, is cut short, or isn't ours."""
        claim = _Claim(FORMAT_VERSION, settings, model, [str(run.resolve())])
        if not self._claim_file.exists():
            if found := self.files():
                raise UserError(
                    f"{found[0]} already exists, and without {self._claim_file} nothing shows how its answers were "
                    "made. Restore that file, or choose another generate.output."
                )
        elif self.files():
            stored = self._read_claim()
            self._require_same(stored, claim, dialogues)
            claim.runs = sorted({*stored.runs, *claim.runs})
            claim.model = stored.model if self.output.exists() else model | stored.model
            if self.output.exists():
                claim.written, claim.digests = stored.written, self._output_digest()
                if claim.digests[0] not in stored.digests:
                    self._require_whole(stored)
                if stored.version == 1 or claim == stored:
                    return
        write_sealed(self._claim_file, asdict(claim))

    def may_add(self, total: int) -> bool:
        """Whether the output lacks some of the `total`, and no run that uses it has a checkpoint that depends on it."""
        claim = self._read_claim()
        begun = any(any(Path(run).glob("checkpoints/step-*")) for run in claim.runs)
        return 0 < claim.written < total and not begun

    def files(self) -> list[Path]:
        """Those that hold answers."""
        return [*([self.output] if self.output.exists() else []), *self._parts()]

    def finished(self, files: Sequence[Path], total: int, poll: Callable[[], None]) -> np.ndarray:
        """[total]: 1 where those files answer the prompt. One that was skipped, or whose line is damaged, has 0."""
        seen = np.zeros(total, np.int32)
        for row, _ in _rows(files, poll, warn=True):
            seen[row["index"] : row["index"] + 1] = 1
        return seen

    def append(self, row: dict[str, Any]) -> None:
        with self._mine.open("ab") as part:
            part.write(sealed_line(json.dumps(row, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"))

    def publish(self, total: int, poll: Callable[[], None]) -> tuple[int, int]:
        """Writes the output in the prompts' order. Returns how many conversations it has, and how many are cut off."""
        places = {}
        with TemporaryFile(dir=self.folder) as joined:  # There may be more parts than files that can be open at once.
            for row, line in _rows(self.files(), poll):
                places[row["index"]] = joined.tell(), row["finish_reason"] == "length"
                joined.write(line)
            require(
                2 * len(places) >= total,
                f"Only {len(places):,} of {total:,} prompts got an answer, and the warnings above say why. Once that "
                "is mended, the same command asks for the others again.",
            )
            with staging(self.output) as staged:
                with staged.open("wb") as output:
                    for _, (offset, _) in sorted(places.items()):
                        joined.seek(offset)
                        output.write(joined.readline())
                claim, new = asdict(self._read_claim()), digest([file_digest(staged)])
                write_sealed(self._claim_file, claim | {"digests": [*self._output_digest(), new]})
        write_sealed(self._claim_file, claim | {"written": len(places), "digests": [new]})
        for part in self._parts():
            remove(part)
        return len(places), sum(cut_off for _, cut_off in places.values())

    def _read_claim(self) -> _Claim:
        try:
            stored = read_sealed(self._claim_file)
            require_version(stored["version"], FORMAT_VERSION, self._claim_file)
            return _Claim(**stored)
        except (ValueError, LookupError, TypeError) as error:
            raise UserError(
                f"{self._claim_file} is damaged, so nothing shows how the answers were made. Choose another "
                f"generate.output or, if {self.output.name} is there, train on a copy of it with data.train."
            ) from error

    def _require_same(self, stored: _Claim, claim: _Claim, dialogues: Callable[[], Iterable[Dialogue]]) -> None:
        if stored.version == 1:
            changed = self._changed_since_version_1(stored.settings, claim.settings, dialogues())
        else:
            changed = differences(stored.settings, claim.settings) or _other_model(stored.model, claim.model)
        require(not changed, f"{self.output} was begun otherwise: {changed}. Choose another generate.output.")
        if stored.version == 1:
            logger.warning(
                "The answers so far have no token ids, so their text is tokenised. They are unchecked: nothing shows "
                "which weights wrote them."
            )

    def _output_digest(self) -> list[str]:
        return [content_digest([self.output], self._memo)] if self.output.exists() else []

    def _require_whole(self, stored: _Claim) -> None:
        """Of an output whose digest is not a stored one. Before version 3 none was stored."""
        with self.output.open("rb") as output:
            found = sum(line.rstrip().endswith(b"}") for line in output)
        require(
            found >= stored.written,
            f"{self.output} has {found:,} of the {stored.written:,} conversations that were written. To generate "
            f"the others again, move it into {self.folder}/ as part.jsonl. To do without them, give a copy of it as "
            "data.train.",
        )
        require(
            not stored.digests,
            f"{self.output} is not as it was written. If you changed it, give a copy of it as data.train. If it is "
            "damaged, restore or delete it.",
        )

    def _changed_since_version_1(
        self, stored: dict[str, Any], settings: dict[str, Any], dialogues: Iterable[Dialogue]
    ) -> str:
        """Its digest is of the prompts as they were read then, so the answered ones themselves are compared."""
        counts = [{PROMPTS: side[PROMPTS].partition(" ")[0]} for side in (stored, settings)]
        if changed := differences(stored | counts[0], {key: settings[key] for key in stored} | counts[1]):
            return changed
        asked = {
            row["index"]: (row.get("source"), _given_lines(row["messages"]))
            for row, _ in _rows(self.files(), lambda: None)
        }
        for dialogue in dialogues:
            source, lines = asked.get(dialogue.index, (None, set()))
            self_written = dialogue.needs_prompt and source == SELF_WRITTEN
            if not (self_written or lines <= _given_lines([*dialogue.messages, *dialogue.script])):
                return f"prompt {dialogue.index + 1} was another"
        return ""

    def _parts(self) -> list[Path]:
        return sorted(path for path in self.folder.glob("*") if path.suffix in (".jsonl", _SEALED))


def _rows(
    files: Sequence[Path], poll: Callable[[], None], warn: bool = False
) -> Iterator[tuple[dict[str, Any], bytes]]:
    """Each answered conversation, and its line. A last line with no end is one that a kill cut short."""
    for path in files:
        with path.open("rb") as lines:
            for number, stored in enumerate(lines, 1):
                line = (unsealed_line(stored) or b"") if path.suffix == _SEALED else stored
                row = _row_in(line) if stored.endswith(b"\n") else {}
                if row is None and warn:
                    logger.warning("%s, line %d is damaged, so its prompt is answered again.", path, number)
                if row and row["messages"]:
                    yield row, line
                if number % 1024 == 0:
                    poll()


def _row_in(line: bytes) -> dict[str, Any] | None:
    try:
        row = json.loads(line)
        return row if type(row["index"]) is int and {"messages", "finish_reason"} <= row.keys() else None
    except (ValueError, LookupError, TypeError):
        return None


def _other_model(stored: dict[str, Any], model: dict[str, Any]) -> str:
    known = stored.keys() & model.keys()
    if WEIGHTS in known:  # Two revisions may have the same.
        known -= {REVISION}
    return differences(*({key: side[key] for key in sorted(known)} for side in (stored, model)))


def _given_lines(messages: list[Message]) -> set[int]:
    given = (text_of(message.get("content") or "") for message in messages if message["role"] != "assistant")
    return {hash(line) for text in given for line in text.splitlines() if line}
