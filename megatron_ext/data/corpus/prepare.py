"""Tokenises sources into a corpus. The work is parallel, cached and resumable."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from megatron_ext.data.chat.images import Images
from megatron_ext.data.chat.rows import Rows
from megatron_ext.data.chat.templating import ChatFormat
from megatron_ext.data.config import DataConfig, ImageRules, Source
from megatron_ext.data.corpus.files import FORMAT_VERSION, CorpusWriter, Manifest, read_checked
from megatron_ext.data.corpus.finishing import finish_corpus
from megatron_ext.data.corpus.held_out import HeldOutPrompt
from megatron_ext.data.corpus.images import IMAGES_FOLDER
from megatron_ext.data.corpus.merging import call_number, weight_groups
from megatron_ext.data.corpus.split import Beginnings, Split, beginnings_of
from megatron_ext.data.corpus.workers import in_workers
from megatron_ext.data.reading import omissions
from megatron_ext.data.reading.image_sources import image_files_digest
from megatron_ext.data.reading.messages import NotACall
from megatron_ext.data.reading.records import BadRecord, Record, source_digest
from megatron_ext.data.reading.shapes import models_of, parse, refusal
from megatron_ext.data.reading.sources import read_sources, require_most_usable
from megatron_ext.errors import UserError, require
from megatron_ext.files import content_digest, digest
from megatron_ext.monitoring.progress import progress

_BLOCK_RECORDS = 256
_BLOCK_MESSAGES = 2048
"""The most messages in a block. Each answer may become a row, so a block of long conversations holds fewer records."""
_BLOCK_BYTES = 32 << 20
"""The most bytes in a block. This matters for records with inline images."""
_VERSION_1_SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet", ".jsonl.gz", ".ndjson.gz", ".json.gz")
BROKEN = "broken record"
NO_ANSWER = "no assistant tokens"
LONG_PROMPT = "prompt fills data.max_length"
OTHER_MODEL = "not by data.model"
_NOT_TRAINING_DATA = (OTHER_MODEL, NotACall.REASON)


@dataclass
class _Outcome:
    source: int
    where: str
    left_out: set[str] = field(default_factory=set)
    models: set[str] = field(default_factory=set)
    rows: Rows | None = None
    call: int = 0
    held_out: HeldOutPrompt | None = None
    opens_alike: bool = False
    dropped: str = ""
    """The reason why the record gives no row, if it gives none."""
    problem: str = ""


_Block = Sequence[tuple[int, Record]]


def corpus_folders(sources: Sequence[Source], chat: ChatFormat, config: DataConfig, cache: Path) -> list[Path]:
    """Returns this corpus's folder under each format version, newest first.

    A folder's name is a digest of everything that affects the tokens.
    """
    memo = cache / "digests"
    contents = [source_digest(source, memo) for source in sources]
    reading = [config.max_record_chars, config.on_bad_record]
    settings = [min(config.max_length, chat.context_length), *reading, float(config.held_out)]
    of_text = [contents, chat.fingerprint, settings, chat.circumstances, config.models()]
    of_rows = [*of_text, images_key(sources, chat, config, memo), weight_groups(sources)]
    keys = [[FORMAT_VERSION, *of_rows, chat.own_code], [4, *of_rows], [3, *of_text]]
    if not (config.models() or config.held_out):  # Earlier versions trained on every answer.
        settings = [config.max_length, *reading]
        keys.append([2, contents, chat.fingerprint, settings, chat.circumstances])
        keys.append([1, [_version_1_digest(source, memo) for source in sources], chat.fingerprint, settings])
    return [cache / f"corpus-{digest(key)}" for key in keys]


def images_key(sources: Sequence[Source], chat: ChatFormat, config: DataConfig, memo: Path) -> list[object]:
    """Returns the part of the cache key that covers images, beyond the sources' own bytes.

    It is empty if the target takes no images.
    """
    if chat.images is None:
        return []
    allowed = [config.image_rules.hosts, config.max_image_bytes, config.max_image_pixels]
    if config.max_record_pixels != ImageRules.max_record_pixels:  # Version 4's cache keys don't include this limit.
        allowed.append(config.max_record_pixels)
    return [image_files_digest(sources, config, memo), chat.images.fingerprint, allowed]


def prepare_corpus(
    sources: Sequence[Source], chat: ChatFormat, config: DataConfig, cache: Path, poll: Callable[[], None]
) -> Path:
    """Builds the corpus unless it is cached, and returns its folder. `poll` is called whenever it is safe to stop."""
    folder = corpus_folders(sources, chat, config, cache)[0]
    if read_checked(folder).fingerprint:
        return folder

    workers = config.workers or min(len(os.sched_getaffinity(0)), 16)
    split = _split(sources, config, workers, poll)

    def encode(block: _Block) -> list[_Outcome]:
        return [_encode(source, record, chat, config, split, folder / IMAGES_FOLDER) for source, record in block]

    with ExitStack() as stack:
        writer = stack.enter_context(closing(CorpusWriter(folder)))
        writer.manifest.held_out_fraction = config.held_out
        writer.manifest.processor = chat.images.fingerprint if chat.images else ""
        records = itertools.islice(read_sources(sources, config.max_record_chars, poll), writer.manifest.records, None)
        bar = stack.enter_context(progress("tokenising record", done=writer.manifest.records))
        for outcomes in stack.enter_context(closing(in_workers(encode, _blocks(records), workers, poll))):
            for outcome in outcomes:
                _write(outcome, writer)
            writer.commit()
            bar.advance(len(outcomes))
            poll()
        _require_one_model(writer.manifest, config.models())
        _require_most_kept(writer.manifest, sources, config.max_length, chat.context_length)
        finish_corpus(writer, folder, weight_groups(sources), poll)
    return folder


@progress("choosing the conversations to hold out")
def _split(sources: Sequence[Source], config: DataConfig, workers: int, poll: Callable[[], None]) -> Split:
    """Builds the held-out split.

    This takes a first pass over the records, to find the openings that many of them share.
    """
    split, wanted = Split(config.held_out), config.models()

    def beginnings(block: _Block) -> list[Beginnings]:
        found = []
        for _, record in block:
            with suppress(BadRecord):  # Tokenising the record later refuses it, or counts it as broken.
                if not wanted or models_of(record).issubset(wanted):
                    found.append(beginnings_of(parse(record, set(), config.image_rules)))
        return found

    if config.held_out:
        records = read_sources(sources, config.max_record_chars, poll)
        with closing(in_workers(beginnings, _blocks(records), workers, poll)) as blocks:
            split.survey(itertools.chain.from_iterable(blocks))
    return split


def _version_1_digest(source: Source, memo: Path) -> str:
    """Returns the source's digest as version 1 computed it.

    That version read every file in a folder that had one of its suffixes, whatever the split.
    """
    folder = Path(source.path).expanduser()
    if not folder.is_dir() or source.fields:
        return source_digest(source, memo)
    files = [path for path in sorted(folder.iterdir()) if path.is_file() and not path.name.startswith(".")]
    return content_digest([path for path in files if path.name.lower().endswith(_VERSION_1_SUFFIXES)], memo)


def _blocks(records: Iterable[tuple[int, Record]]) -> Iterator[_Block]:
    block, messages, size = [], 0, 0
    for source, record in records:
        block.append((source, record))
        values = record.value.values() if isinstance(record.value, dict) else []
        messages += sum(len(value) for value in values if isinstance(value, list) and value and type(value[0]) is dict)
        size += _size(record.value)
        if len(block) == _BLOCK_RECORDS or messages >= _BLOCK_MESSAGES or size >= _BLOCK_BYTES:
            yield block
            block, messages, size = [], 0, 0
    if block:
        yield block


def _size(value: object) -> int:
    """Returns the total length of the strings and bytes in a record."""
    if isinstance(value, dict):
        return sum(map(_size, value.values()))
    if isinstance(value, list):
        return sum(map(_size, value)) if value and type(value[0]) is not int else 0
    return len(value) if isinstance(value, str | bytes) else 0


def _encode(source: int, record: Record, chat: ChatFormat, config: DataConfig, split: Split, images: Path) -> _Outcome:
    """Tokenises one record. Its images are written to the folder `images`, so that the outcome holds no image data."""
    outcome, wanted = _Outcome(source, record.where), config.models()

    def kept(found: Images) -> Images:
        return tuple(image.kept_in(images) for image in found)

    try:
        models = models_of(record)
        if wanted and not models.issubset(wanted):
            return replace(outcome, models=models, dropped=OTHER_MODEL)
        conversation = parse(record, outcome.left_out, config.image_rules)
        rows = chat.encode(conversation, config.max_length)
        beginnings = beginnings_of(conversation) if config.held_out and (rows.examples or rows.cut) else []
        outcome.opens_alike = bool(beginnings) and (split.opens_alike(beginnings) or not conversation.templated)
        if split.holds_out(beginnings):
            prompt = chat.prompt(conversation, last=True)
            shown = kept(chat.images_in(prompt, conversation.messages))
            outcome.held_out = HeldOutPrompt(prompt, conversation.group, shown)
    except NotACall:
        return replace(outcome, dropped=NotACall.REASON)
    except BadRecord as error:
        if config.on_bad_record == "stop":
            raise refusal(record, error) from error
        return replace(outcome, dropped=BROKEN, problem=f"{record.where}: {error}")
    if not rows.examples:
        return replace(outcome, dropped=LONG_PROMPT if rows.cut else NO_ANSWER)
    rows.examples = [replace(row, images=kept(row.images)) if row.images else row for row in rows.examples]
    return replace(outcome, models=models, rows=rows, call=call_number(record, conversation, rows))


def _write(outcome: _Outcome, writer: CorpusWriter) -> None:
    manifest, rows = writer.manifest, outcome.rows
    manifest.records += 1
    manifest.opens_alike |= outcome.opens_alike
    omissions.tally(manifest.left_out, outcome.left_out)
    omissions.tally(manifest.models, outcome.models)
    if outcome.held_out:
        writer.hold_out(outcome.held_out.line())
    if rows is None:
        omissions.tally(manifest.dropped, [outcome.dropped])
        if outcome.problem and len(manifest.first_broken) < 5:
            manifest.first_broken.append(outcome.problem)
        return
    omissions.tally(manifest.notes, rows.notes)
    manifest.cut += rows.cut
    manifest.from_ids = (manifest.from_ids or 0) + rows.from_ids
    manifest.split += len(rows.examples) > 1
    for example in rows.examples:
        writer.append(example, ~outcome.source if outcome.held_out else outcome.source, outcome.where, outcome.call)


def _require_one_model(manifest: Manifest, wanted: list[str]) -> None:
    """Refuses data with answers by several models, unless `data.model` chooses among them.

    A server may give the target any name, so only the user can say which one it is.
    """
    found = omissions.counted(manifest.models)
    require(
        wanted or len(manifest.models) <= 1,
        f"The data has answers by several models: {found}. Set data.model to the target's name there, or to a list of "
        "its names. To have the target answer them all, pass the data as generate.prompts.",
    )
    require(
        not wanted or not manifest.models or any(name in manifest.models for name in wanted),
        f"No answer in the data is by data.model={','.join(wanted)}. Its models are {found}.",
    )


def _require_most_kept(manifest: Manifest, sources: Sequence[Source], max_length: int, context_length: int) -> None:
    """Refuses a corpus that lost more than half of its records.

    Another model's records, and records that aren't calls, were never meant for training, so they don't count.
    """
    lost = {reason: count for reason, count in manifest.dropped.items() if reason not in _NOT_TRAINING_DATA}
    total = manifest.records - sum(manifest.dropped.get(reason, 0) for reason in _NOT_TRAINING_DATA)
    if manifest.conversations:
        require_most_usable(lost.get(BROKEN, 0), total, manifest.first_broken[:1])
        if 2 * sum(lost.values()) <= total:
            return
    too_long = f"data.max_length={max_length} (raise it, or remove them)"
    if context_length <= max_length:
        too_long = (
            f"the target's context of {context_length} tokens, beyond which data.max_length can't go (remove them)"
        )
    causes = {
        BROKEN: f"are broken, beginning with {''.join(manifest.first_broken[:1])} (fix or remove them)",
        NO_ANSWER: "have no assistant's answer (remove them, or have the target answer, with generate.prompts)",
        LONG_PROMPT: f"have a prompt that fills {too_long}",
    }
    why = ", and ".join(f"{count:,} of {total:,} records {causes[reason]}" for reason, count in lost.items())
    what = "Most of the data would be lost" if manifest.conversations else "No supervised tokens"
    names = ", ".join(source.path for source in sources)
    left_out = omissions.describe(manifest.left_out, sources)
    empty = "none of its records is a call for text" if manifest.records else "it holds no records"
    raise UserError(" ".join([f"{what} in {names}: {why or empty}.", *left_out]))
