"""Tokenises sources into a corpus: in parallel, once, and resumably."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path

from megatron_ext.data import omissions
from megatron_ext.data.config import DataConfig, Source
from megatron_ext.data.corpus_files import FORMAT_VERSION, CorpusWriter, Manifest, read_checked
from megatron_ext.data.records import BadRecord, Record, source_digest
from megatron_ext.data.rows import Rows
from megatron_ext.data.shapes import parse, refusal
from megatron_ext.data.sources import read_sources, require_most_usable
from megatron_ext.data.templating import ChatFormat
from megatron_ext.data.workers import in_workers
from megatron_ext.errors import UserError
from megatron_ext.files import content_digest, digest

_BLOCK_RECORDS = 256
_BLOCK_MESSAGES = 2048
"""Each answer may become a row of its own, so a block of long conversations holds fewer."""
_VERSION_1_SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet", ".jsonl.gz", ".ndjson.gz", ".json.gz")
BROKEN = "broken record"
NO_ANSWER = "no assistant tokens"
LONG_PROMPT = "prompt fills data.max_length"


@dataclass
class _Outcome:
    source: int
    where: str
    left_out: set[str] = field(default_factory=set)
    rows: Rows | None = None
    problem: str = ""


_Block = Sequence[tuple[int, Record]]


def corpus_folder(sources: Sequence[Source], chat: ChatFormat, config: DataConfig, cache: Path) -> Path:
    """It is named for all that shapes the corpus."""
    contents = [source_digest(source, cache / "digests") for source in sources]
    key = digest([FORMAT_VERSION, contents, chat.fingerprint, _settings(config), chat.circumstances])
    return cache / f"corpus-{key}"


def prepare_corpus(
    sources: Sequence[Source], chat: ChatFormat, config: DataConfig, cache: Path, poll: Callable[[], None]
) -> Path:
    """Returns the folder of the corpus. `poll` is called whenever progress is safe."""
    folder = corpus_folder(sources, chat, config, cache)
    if read_checked(folder).fingerprint:
        return folder

    def encode(block: _Block) -> list[_Outcome]:
        return [_encode(source, record, chat, config) for source, record in block]

    with ExitStack() as stack:
        writer = stack.enter_context(closing(CorpusWriter(folder)))
        records = itertools.islice(read_sources(sources, config.max_record_chars, poll), writer.manifest.records, None)
        workers = config.workers or min(len(os.sched_getaffinity(0)), 16)
        for outcomes in stack.enter_context(closing(in_workers(encode, _blocks(records), workers, poll))):
            for outcome in outcomes:
                _write(outcome, writer)
            writer.commit()
            poll()
        _require_conversations(writer.manifest, sources)
        writer.finish()
    return folder


def version_1_folder(sources: Sequence[Source], chat: ChatFormat, config: DataConfig, cache: Path) -> Path:
    """Where the release that wrote version 1 would have put the corpus of these sources and settings."""

    def contents(source: Source) -> str:
        folder = Path(source.path).expanduser()
        if not folder.is_dir() or source.fields:
            return source_digest(source, cache / "digests")
        files = [path for path in sorted(folder.iterdir()) if path.is_file() and not path.name.startswith(".")]
        return content_digest([f for f in files if f.name.lower().endswith(_VERSION_1_SUFFIXES)], cache / "digests")

    return cache / f"corpus-{digest([1, list(map(contents, sources)), chat.fingerprint, _settings(config)])}"


def _settings(config: DataConfig) -> list[int | str]:
    return [config.max_length, config.max_record_chars, config.on_bad_record]


def _blocks(records: Iterable[tuple[int, Record]]) -> Iterator[_Block]:
    block, messages = [], 0
    for source, record in records:
        block.append((source, record))
        values = record.value.values() if isinstance(record.value, dict) else []
        messages += sum(len(value) for value in values if isinstance(value, list) and value and type(value[0]) is dict)
        if len(block) == _BLOCK_RECORDS or messages >= _BLOCK_MESSAGES:
            yield block
            block, messages = [], 0
    if block:
        yield block


def _encode(source: int, record: Record, chat: ChatFormat, config: DataConfig) -> _Outcome:
    outcome = _Outcome(source, record.where)
    try:
        outcome.rows = chat.encode(parse(record, outcome.left_out), config.max_length)
    except BadRecord as error:
        if config.on_bad_record == "stop":
            raise refusal(record, error) from error
        outcome.problem = f"{record.where}: {error}"
    return outcome


def _write(outcome: _Outcome, writer: CorpusWriter) -> None:
    manifest, rows = writer.manifest, outcome.rows
    manifest.records += 1
    omissions.tally(manifest.left_out, outcome.left_out)
    omissions.tally(manifest.notes, rows.notes if rows else ())
    if rows and rows.examples:
        manifest.cut += rows.cut
        manifest.split += len(rows.examples) > 1
        for example in rows.examples:
            writer.append(example, outcome.source, outcome.where)
        return
    reason = BROKEN if rows is None else LONG_PROMPT if rows.cut else NO_ANSWER
    manifest.dropped[reason] = manifest.dropped.get(reason, 0) + 1
    if outcome.problem and len(manifest.first_broken) < 5:
        manifest.first_broken.append(outcome.problem)


def _require_conversations(manifest: Manifest, sources: Sequence[Source]) -> None:
    if manifest.conversations:
        require_most_usable(manifest.dropped.get(BROKEN, 0), manifest.records, manifest.first_broken[:1])
        return
    mends = {
        BROKEN: f"were broken ({'; '.join(manifest.first_broken[:1])})",
        NO_ANSWER: "have no assistant's answer (to have the target answer, pass the file as generate.prompts)",
        LONG_PROMPT: "have a prompt that fills data.max_length (raise it)",
    }
    why = ", and ".join(f"{count} records {mends[reason]}" for reason, count in manifest.dropped.items())
    names = ", ".join(source.path for source in sources)
    left_out = omissions.describe(manifest.left_out, sources)
    raise UserError(" ".join([f"No supervised tokens in {names}: {why or 'it holds no records'}.", *left_out]))
