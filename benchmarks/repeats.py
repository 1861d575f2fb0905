"""Logs of chats behind one long system prompt: the target's time and the cache's bytes, against each call by itself."""

import itertools
import json
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch

from megatron_ext import api
from megatron_ext.backends.transformers import TransformersBackend
from megatron_ext.data.corpus.files import CorpusWriter
from megatron_ext.data.corpus.stored import Corpus
from megatron_ext.data.reading.folders import files_of
from megatron_ext.data.reading.records import Record
from megatron_ext.data.reading.shapes import parse
from megatron_ext.features.source import read
from megatron_ext.run.corpus import tokenised
from megatron_ext.run.features import filled_cache
from megatron_ext.run.resolve import provisional_spec, resolve_inputs, resolve_kernels
from megatron_ext.run.session import Session, open_session
from megatron_ext.training.preemption import StopRequest

TURNS, SYSTEM_TOKENS = 8, 2000


def compare(overrides: list[str], scratch: Path, chats: int, tiny: bool) -> None:
    """The turns are the training file's, which must be JSON Lines of `messages`."""
    lines = files_of(api.load_config(overrides).data.train_sources()[0])[0].read_bytes().splitlines()
    log = scratch / "log.jsonl"
    config = api.load_config([*overrides, f"data.train={log}", "data.held_out=0", f"output_dir={scratch}"])
    with open_session(config, StopRequest()) as session:
        exchanges = (json.loads(line)["messages"][-2:] for line in itertools.cycle(lines))
        system = _system_prompt(session.files.tokenizer, 100 if tiny else SYSTEM_TOKENS)
        turns = 2 if tiny else TURNS
        calls = [call for _ in range(chats) for call in _calls(system, exchanges, turns)]
        log.write_text("".join(json.dumps(call) + "\n" for call in calls))
        session = resolve_inputs(session)
        ours, spec = tokenised(session), provisional_spec(session)
        tokens = _row_for_each_call(session, calls, scratch / "calls").manifest.tokens
        print(f"{chats} chats in {len(calls)} calls have {tokens:,} tokens, {ours.supervised.sum():,} of them answers.")
        session = resolve_kernels(session, spec)
        if isinstance(session.backend.reader, TransformersBackend):  # Loading is not timed.
            session.backend.reader.target(spec.taps)
        live_s = _timed(session, lambda: _read_live(session, ours))[0]
        ours_s, ours_bytes = _cached(session, ours)
        print(f"  merged and shared: {live_s:.1f} s live; {ours_s:.1f} s for {ours_bytes / 1e6:.1f} MB", flush=True)
        first_chat = _row_for_each_call(session, calls[:turns], scratch / "first")
        plain_s, plain_bytes = _cached(session, first_chat)
    print(f"  each call by itself, for the first chat: {plain_s:.1f} s for {plain_bytes / 1e6:.1f} MB")
    plain_s, plain_bytes = (value * tokens / first_chat.manifest.tokens for value in (plain_s, plain_bytes))
    print(f"  so for all, by their tokens: {plain_s:.1f} s for {plain_bytes / 1e6:.1f} MB")
    print(f"  of its time: {ours_s / plain_s:.3f}; of its bytes: {ours_bytes / plain_bytes:.3f}")


def _system_prompt(tokenizer: Any, tokens: int) -> str:
    """Returns the start of Python's language reference."""
    words = " ".join(" ".join(topics.values()).split()[:tokens])
    return tokenizer.decode(tokenizer.encode(words, add_special_tokens=False, verbose=False)[:tokens])


def _calls(system: str, exchanges: Iterator[list[Any]], turns: int) -> Iterator[dict[str, Any]]:
    messages = [{"role": "system", "content": system}]
    for question, answer in itertools.islice(exchanges, turns):
        yield {"request": {"messages": [*messages, question]}, "response": {"choices": [{"message": answer}]}}
        messages += [question, answer]


def _row_for_each_call(session: Session, calls: list[dict[str, Any]], folder: Path) -> Corpus:
    with closing(CorpusWriter(folder)) as writer:
        for number, call in enumerate(calls, 1):
            where = f"call {number}"
            for row in session.chat.encode(parse(Record(where, call), set()), session.config.data.max_length).examples:
                writer.append(row, 0, where)
        writer.finish()
    return Corpus(folder)


def _read_live(session: Session, corpus: Corpus) -> None:
    """Reads one epoch of live features, with a micro-batch for each row."""
    source = session.backend.reader.features(corpus, provisional_spec(session).taps, beside_training=True)
    for row in range(len(corpus)):
        read(source, corpus, [row], session.world.device)


def _cached(session: Session, corpus: Corpus) -> tuple[float, float]:
    """Returns the seconds that filling the cache takes, and its bytes on disk."""
    seconds, cache = _timed(session, lambda: filled_cache(session, corpus, provisional_spec(session)))
    return seconds, sum(path.stat().st_size for path in cache.folder.glob("shard-*"))


def _timed[T](session: Session, work: Callable[[], T]) -> tuple[float, T]:
    started = time.perf_counter()
    result = work()
    torch.get_device_module(session.world.device).synchronize()
    return time.perf_counter() - started, result
