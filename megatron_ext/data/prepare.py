"""Tokenises sources into a corpus: in parallel, once, and resumably."""

import itertools
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from megatron_ext.data.config import DataConfig, Source
from megatron_ext.data.corpus import FORMAT_VERSION, CorpusWriter, Manifest
from megatron_ext.data.records import BadRecord, Record, read_records, source_digest
from megatron_ext.data.shapes import parse, refusal
from megatron_ext.data.templating import ChatFormat, Example
from megatron_ext.errors import require
from megatron_ext.files import digest

_BLOCK_RECORDS = 256
BROKEN = "broken record"
NO_ANSWER = "no assistant tokens"
LONG_PROMPT = "prompt fills data.max_length"


@dataclass(frozen=True)
class _Outcome:
    source: int
    where: str
    example: Example | None = None
    cut: bool = False
    dropped: str = ""
    problem: str = ""


_Block = Sequence[tuple[int, Record]]
_Encoder = Callable[[_Block], list[_Outcome]]


def prepare_corpus(
    sources: Sequence[Source], chat: ChatFormat, config: DataConfig, cache: Path, poll: Callable[[], None]
) -> Path:
    """Returns the folder of the corpus, named for all that shapes it. `poll` is called whenever progress is safe."""
    contents = [source_digest(source, cache / "digests") for source in sources]
    settings = [config.max_length, config.max_record_chars, config.on_bad_record]
    folder = cache / f"corpus-{digest([FORMAT_VERSION, contents, chat.fingerprint, settings])}"
    if Manifest.read(folder).fingerprint:
        return folder
    records = ((n, item) for n, source in enumerate(sources) for item in read_records(source, config.max_record_chars))

    def encode(block: _Block) -> list[_Outcome]:
        return [_encode(source, record, chat, config) for source, record in block]

    with closing(CorpusWriter(folder)) as writer:
        blocks = itertools.batched(itertools.islice(records, writer.manifest.records, None), _BLOCK_RECORDS)
        for outcomes in _in_workers(encode, blocks, config.workers or min(len(os.sched_getaffinity(0)), 16)):
            for outcome in outcomes:
                _write(outcome, writer)
            writer.commit()
            poll()
        _require_conversations(writer.manifest, sources)
        writer.finish()
    return folder


def _encode(source: int, record: Record, chat: ChatFormat, config: DataConfig) -> _Outcome:
    try:
        example = chat.encode(parse(record))
    except BadRecord as error:
        if config.on_bad_record == "stop":
            raise refusal(record, error) from error
        return _Outcome(source, record.where, dropped=BROKEN, problem=f"{record.where}: {error}")
    mask = example.mask.copy()
    mask[:1] = False  # Nothing comes before the first token to predict it from.
    kept = np.flatnonzero(mask[: config.max_length])
    if not len(kept):
        return _Outcome(source, record.where, dropped=LONG_PROMPT if mask.any() else NO_ANSWER)
    end = kept[-1] + 1  # What follows the last answer would cost a target pass and teach nothing.
    return _Outcome(source, record.where, Example(example.tokens[:end], mask[:end]), cut=bool(mask[end:].any()))


def _write(outcome: _Outcome, writer: CorpusWriter) -> None:
    manifest = writer.manifest
    manifest.records += 1
    manifest.cut += outcome.cut
    if outcome.example is not None:
        writer.append(outcome.example, outcome.source, outcome.where)
        return
    manifest.dropped[outcome.dropped] = manifest.dropped.get(outcome.dropped, 0) + 1
    if outcome.problem and len(manifest.first_broken) < 5:
        manifest.first_broken.append(outcome.problem)


def _require_conversations(manifest: Manifest, sources: Sequence[Source]) -> None:
    mends = {
        BROKEN: f"were broken ({'; '.join(manifest.first_broken[:1])})",
        NO_ANSWER: "have no assistant's answer (to have the target answer, pass the file as generate.prompts)",
        LONG_PROMPT: "have a prompt that fills data.max_length (raise it)",
    }
    why = ", and ".join(f"{count} records {mends[reason]}" for reason, count in manifest.dropped.items())
    names = ", ".join(source.path for source in sources)
    require(manifest.conversations, f"No supervised tokens in {names}: {why or 'it holds no records'}.")


def _in_workers(encode: _Encoder, blocks: Iterable[_Block], workers: int) -> Iterator[list[_Outcome]]:
    """`map`, in order, with a bounded number of blocks in memory. Forking spares each worker the imports."""
    context = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(workers, context, initializer=_start_worker, initargs=(encode,)) as pool:
        pending: deque[Future[list[_Outcome]]] = deque()
        for block in blocks:
            pending.append(pool.submit(_work, block))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


_worker_encode: _Encoder


def _start_worker(encode: _Encoder) -> None:
    global _worker_encode
    _worker_encode = encode
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    for number in (signal.SIGUSR1, signal.SIGTERM, signal.SIGINT):  # Slurm signals every process of a job.
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    multiprocessing.parent_process().join()  # type: ignore[union-attr]
    os._exit(1)


def _work(block: _Block) -> list[_Outcome]:
    return _worker_encode(block)
