"""Tells from some logged answers whether the target can have written them."""

import itertools
from pathlib import Path

import torch
from torch import Tensor

from megatron_ext.data.config import Source
from megatron_ext.data.corpus.prepare import prepare_corpus
from megatron_ext.data.corpus.stored import Corpus
from megatron_ext.features.batch import Batch
from megatron_ext.features.source import read
from megatron_ext.files import remove
from megatron_ext.parallel.world import Poll
from megatron_ext.refresh.samples import read_calls
from megatron_ext.run.resolve import outline
from megatron_ext.run.session import Session
from megatron_ext.target.embedding_and_head import Head

_CALLS, _TOKENS_A_ROW = 12, 128
_TAIL, _MOST_IN_TAIL = 0.02, 0.15
"""Sampling lands in a tail as often as its probability says. Parsed tool calls and forced tokens add a little."""
_COLDEST = 0.3
"""Rounding and quantisation flip a near tie, which at this temperature is no surprise."""


def foreign_cause(session: Session, answers: Path, count: int) -> str | None:
    """None if the file's `count` calls may well be the target's."""
    world, taps = session.world, outline(session).taps
    folder, temperatures = world.by_leader(lambda poll: _probe(session, answers, count, poll))
    corpus = Corpus(folder)
    source = session.backend.reader.features(corpus, taps, beside_training=world.device.type == "cuda")
    flags = []
    for row in range(len(corpus)):
        line = int(corpus.where(row).rpartition(" ")[2])
        with world.watchdog():
            batch = read(source, corpus, [row], world.device)
            flags.append(_in_tail(session.embedding_and_head.head, batch, temperatures[line - 1]))
    share = world.broadcast(float(torch.cat(flags).float().mean()))
    if not share > _MOST_IN_TAIL:
        return None
    return (
        f"the new logs are foreign: {share:.0%} of a sample of their answers' tokens are ones that the target would "
        f"hardly choose, where its own answers have about {_TAIL:.0%}. Check target.name and the chat template. To "
        "have the target answer these requests itself, give the logs as generate.prompts"
    )


def _probe(session: Session, answers: Path, count: int, poll: Poll) -> tuple[Path, list[float]]:
    """A corpus of evenly spaced calls, and each one's temperature. One that is unknown may have been as high as 1."""
    folder = session.folder.cache / "probe"
    remove(folder)
    folder.mkdir(parents=True)
    path = folder / "calls.jsonl"
    with answers.open("rb") as lines:
        path.write_bytes(b"".join(itertools.islice(lines, 0, None, max(count // _CALLS, 1))))
    temperatures = [1.0 if call.temperature is None else max(call.temperature, _COLDEST) for call in read_calls(path)]
    return prepare_corpus([Source(str(path))], session.chat, session.config.data, folder, poll), temperatures


def _in_tail(head: Head, batch: Batch, temperature: float) -> Tensor:
    """For some answer tokens, whether each is among the least likely ones that have `_TAIL` of the probability."""
    places = batch.inside_answers()[:_TOKENS_A_ROW]
    probabilities = (head.logits(batch.target_states.final[places]) / temperature).softmax(-1)
    chosen = probabilities.gather(1, batch.tokens[places + 1, None])
    return (probabilities * (probabilities <= chosen)).sum(1) < _TAIL
