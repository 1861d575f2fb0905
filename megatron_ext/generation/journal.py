"""Saves generated conversations so that they survive a kill, and joins them into the output file."""

import json
import logging
import math
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, NamedTuple

import numpy as np

from megatron_ext.data.reading.messages import Message, text_of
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
from megatron_ext.generation.dialogue import SELF_WRITTEN, UNASKED, Dialogue

logger = logging.getLogger(__name__)

FORMAT_VERSION = 4
_SEALED = ".answers"
"""The suffix of a part file whose lines have checksums. Any other part is plain JSON Lines, like the output."""
PROMPTS = "the prompts"
REVISION, WEIGHTS = "target.revision", "the target's weights"
WRITER, A_SERVER = "what answers", "generate.server"


@dataclass
class _Claim:
    """The contents of `settings.json`, which records how the output is generated."""

    version: int
    settings: dict[str, Any]
    model: dict[str, Any] = field(default_factory=dict)
    """The known facts about the model.

    A server's weights may be unknown, so only keys that both sides have are compared.
    """
    runs: list[str] = field(default_factory=list)
    """Every `output_dir` that has used the output."""
    written: int = 0
    """The number of conversations in the output."""
    digests: list[str] = field(default_factory=list)
    """The digests that the output may have. There are two while a new output replaces the old one."""
    prompt_limit: int | None = None
    """The length from which prompts were left out of the output. It is None before version 4, which had no limit."""
    cut_short: bool = False
    """True if `train.minutes` ended the generation early."""


class Written(NamedTuple):
    """A conversation in the output."""

    offset: int
    cut_off: bool
    unasked: float
    """The length of the too long prompt at which the conversation ended, or infinity if it didn't end early."""


class Journal:
    """The folder of partial results beside the output.

    Each process appends to its own file, so only a file's last line can be incomplete.
    """

    def __init__(self, output: Path, memo: Path) -> None:
        """`memo` is the cache folder for `content_digest`."""
        self.output, self._memo = output, memo
        self.folder = output.with_name(f"{output.name}.parts")
        self._mine, self._claim_file = self.folder / f"{uuid.uuid4().hex}{_SEALED}", self.folder / "settings.json"

    def claim(
        self, settings: dict[str, Any], model: dict[str, Any], run: Path, dialogues: Callable[[], Iterable[Dialogue]]
    ) -> None:
        """Records this run's settings for the output.

        Refuses an output that was generated with different settings or another model, is truncated, or wasn't written
        by us.
        """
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
                claim.prompt_limit, claim.cut_short = stored.prompt_limit, stored.cut_short
                if claim.digests[0] not in stored.digests:
                    self._require_whole(stored)
                if stored.version == 1 or claim == stored:
                    return
        write_sealed(self._claim_file, asdict(claim))

    def may_add(self, model: dict[str, Any], prompt_limit: int, total: int) -> bool:
        """Returns whether more answers may be added to the output.

        That is so if it lacks some of the `total`, or prompts that now fit, and no checkpoint was trained on it.
        """
        claim = self._read_claim()
        has_checkpoints = any(any(Path(run).glob("checkpoints/step-*")) for run in claim.runs)
        lacks = claim.cut_short or 0 < claim.written < total or prompt_limit > (claim.prompt_limit or math.inf)
        return lacks and not has_checkpoints and not _other_model(claim.model, model)

    def files(self) -> list[Path]:
        """Returns the files that hold answers: the output and the parts."""
        return [*([self.output] if self.output.exists() else []), *self._parts()]

    def finished(self, files: Sequence[Path], total: int, prompt_limit: int, poll: Callable[[], None]) -> np.ndarray:
        """Returns an array of `total` flags, with 1 for each prompt that the files answer.

        A prompt has 0 if it was skipped, if its line is damaged, or if it ended before a turn that now fits.
        """
        seen = np.zeros(total, np.int32)
        for row, _ in _rows(files, poll, warn=True):
            if row.get(UNASKED, math.inf) >= prompt_limit:
                seen[row["index"] : row["index"] + 1] = 1
        return seen

    def append(self, row: dict[str, Any]) -> None:
        with self._mine.open("ab") as part:
            part.write(sealed_line(json.dumps(row, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"))

    def publish(
        self, total: int, prompt_limit: int, poll: Callable[[], None], cut_short: bool = False
    ) -> list[Written]:
        """Writes the output in the prompts' order. `total` counts the prompts that are within the limit."""
        places: dict[int, Written] = {}
        with TemporaryFile(dir=self.folder) as joined:  # There may be more parts than files that can be open at once.
            for row, line in _rows(self.files(), poll):
                found = Written(joined.tell(), row["finish_reason"] == "length", row.get(UNASKED, math.inf))
                if found.unasked >= places.get(row["index"], found).unasked:  # Keep the one that got further.
                    places[row["index"]] = found
                    joined.write(line)
            require(
                2 * len(places) >= total or (cut_short and places),
                f"Only {len(places):,} of {total:,} prompts got an answer, and the warnings above say why. Once that "
                "is fixed, the same command asks for the others again.",
            )
            with staging(self.output) as staged:
                with staged.open("wb") as output:
                    for _, written in sorted(places.items()):
                        joined.seek(written.offset)
                        output.write(joined.readline())
                claim, new = asdict(self._read_claim()), digest([file_digest(staged)])
                write_sealed(self._claim_file, claim | {"digests": [*self._output_digest(), new]})
        outcome = {"written": len(places), "prompt_limit": prompt_limit, "cut_short": cut_short and len(places) < total}
        write_sealed(self._claim_file, claim | outcome | {"digests": [new]})
        for part in self._parts():
            remove(part)
        return list(places.values())

    def _read_claim(self) -> _Claim:
        try:
            stored = read_sealed(self._claim_file, sealed_since=3)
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
            # A server's finished output can be trained on without the server, and nothing is ever added to it.
            is_finished = self.output.exists() and stored.model.get(WRITER) == A_SERVER
            model = claim.model | {WRITER: A_SERVER} if is_finished else claim.model
            changed = differences(stored.settings, claim.settings) or _other_model(stored.model, model)
        or_train = f", or give {self.output.name} as data.train" if self.output.exists() else ""
        require(
            not changed,
            f"{self.output} was generated with different settings: {changed}. "
            f"Choose another generate.output{or_train}.",
        )
        if stored.version == 1:
            logger.warning(
                "The answers so far have no token ids, so their text is tokenised. They are unchecked: nothing shows "
                "which weights wrote them."
            )

    def _output_digest(self) -> list[str]:
        return [content_digest([self.output], self._memo)] if self.output.exists() else []

    def _require_whole(self, stored: _Claim) -> None:
        """Checks an output whose digest is not among the stored ones. Before version 3, no digest was stored."""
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
        """Describes what differs from a version 1 journal, or returns "".

        Its digest depends on how prompts were read at that time, so the answered prompts themselves are compared.
        """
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
                return f"prompt {dialogue.index + 1} was different"
        return ""

    def _parts(self) -> list[Path]:
        return sorted(path for path in self.folder.glob("*") if path.suffix in (".jsonl", _SEALED))


def _rows(
    files: Sequence[Path], poll: Callable[[], None], warn: bool = False
) -> Iterator[tuple[dict[str, Any], bytes]]:
    """Yields each answered conversation with its line. A last line with no line break was cut short by a kill."""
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
    if WEIGHTS in known:  # Two revisions may have the same weights.
        known -= {REVISION}
    return differences(*({key: side[key] for key in sorted(known)} for side in (stored, model)))


def _given_lines(messages: list[Message]) -> set[int]:
    given = (text_of(message.get("content") or "") for message in messages if message["role"] != "assistant")
    return {hash(line) for text in given for line in text.splitlines() if line}
