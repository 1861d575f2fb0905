"""Checks a sample of each log's answers, to tell whether the target can have written them."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from megatron_ext.data.config import Source
from megatron_ext.data.corpus.prepare import prepare_corpus
from megatron_ext.data.corpus.stored import Corpus
from megatron_ext.features.batch import Batch
from megatron_ext.features.source import read
from megatron_ext.files import remove
from megatron_ext.monitoring.progress import progress
from megatron_ext.parallel.world import Poll
from megatron_ext.refresh.origins import CHECKED
from megatron_ext.refresh.samples import Sample, read_calls
from megatron_ext.run.resolve import provisional_spec
from megatron_ext.run.session import Session
from megatron_ext.settings.data import LONGEST_LIMIT
from megatron_ext.target.embedding_and_head import Head

_CALLS, _TOKENS_A_ROW = 12, 128
_MOST_GROUPS = 32
"""The most groups of logs that are checked separately. With more logs than this, neighbours by name share a group."""
_TAIL, _MOST_IN_TAIL = 0.02, 0.15
"""The probability mass of the tail, and the largest share of tokens that may fall in it.

Sampled tokens land in the tail as often as its mass says. Parsed tool calls and forced tokens add a little.
"""
_FEWEST_IN_TAIL = 5
"""The fewest tail tokens that count as evidence. Fewer may be chance, however short the sample is."""
_MIN_TEMPERATURE = 0.3
"""The lowest temperature assumed. Rounding and quantisation can flip a near tie, which is still likely at this one."""


@progress("checking that the target wrote the logs")
def foreign_logs(session: Session, text: Path, origins: Sequence[int]) -> dict[int, float]:
    """Returns the logs whose new answers are not the target's, each with its share of unlikely tokens.

    `origins` gives the log of each new answer in the attempt's folder, `text`.
    """
    logs = sorted(set(origins) - {CHECKED})
    if not logs:
        return {}
    groups = {log: place * _MOST_GROUPS // max(len(logs), _MOST_GROUPS) for place, log in enumerate(logs)}
    lines = defaultdict(list)
    for line, origin in enumerate(origins):
        if origin != CHECKED:
            lines[groups[origin]].append(line)
    chosen = sorted(line for its in lines.values() for line in its[:: math.ceil(len(its) / _CALLS)])
    in_tail, tokens = Counter[int](), Counter[int]()
    for line, (its_in_tail, its_tokens) in session.world.broadcast(_unlikely_tokens(session, text, chosen)).items():
        in_tail[groups[origins[line]]] += its_in_tail
        tokens[groups[origins[line]]] += its_tokens
    shares = {group: count / tokens[group] for group, count in in_tail.items() if count >= _FEWEST_IN_TAIL}
    return {log: shares[group] for log, group in groups.items() if shares.get(group, 0) > _MOST_IN_TAIL}


def describe_foreign(share: float) -> str:
    return (
        f"{share:.0%} of a sample of their answers' tokens are ones that the target would hardly choose, where its own "
        f"answers have about {_TAIL:.0%}. Check target.name and the chat template. To have the target answer these "
        "requests itself, give the logs as generate.prompts"
    )


def _unlikely_tokens(session: Session, text: Path, lines: list[int]) -> dict[int, tuple[int, int]]:
    """Returns two counts for each of these lines of the new answers: the tokens in the target's tail, and all the
    tokens checked.
    """
    world, taps = session.world, provisional_spec(session).taps
    folder, temperatures = world.by_leader(lambda poll: _probe(session, text, set(lines), poll))
    corpus = Corpus(folder)
    source = session.backend.reader.features(corpus, taps, beside_training=world.device.type == "cuda")
    counts = {}
    for row in range(len(corpus)):
        place = int(corpus.where(row).rpartition(" ")[2]) - 1
        with world.watchdog():
            batch = read(source, corpus, [row], world.device)
            flags = _in_tail(session.embedding_and_head.head, batch, temperatures[place])
        counts[lines[place]] = int(flags.sum()), len(flags)
    return counts


def _probe(session: Session, text: Path, lines: set[int], poll: Poll) -> tuple[Path, list[float]]:
    """Builds a corpus of those lines, and returns it with each line's temperature.

    An unknown temperature is taken to be 1.
    """
    folder = session.folder.cache / "probe"
    remove(folder)
    folder.mkdir(parents=True)
    path = folder / "calls.jsonl"
    with Sample("new", "answers").path(text).open("rb") as answers, path.open("wb") as chosen:
        chosen.writelines(line for number, line in enumerate(answers) if number in lines)
    temperatures = [
        1.0 if call.temperature is None else max(call.temperature, _MIN_TEMPERATURE) for call in read_calls(path)
    ]
    data = replace(session.config.data, held_out=0.0, max_length=max(session.config.data.max_length, LONGEST_LIMIT))
    return prepare_corpus([Source(str(path))], session.chat, data, folder, poll), temperatures


def _in_tail(head: Head, batch: Batch, temperature: float) -> Tensor:
    """Marks which of the first answer tokens are in the tail: the least likely tokens, which together have `_TAIL` of
    the probability.
    """
    places = batch.inside_answers()[:_TOKENS_A_ROW]
    probabilities = (head.logits(batch.target_states.final[places]) / temperature).softmax(-1)
    chosen = probabilities.gather(1, batch.tokens[places + 1, None])
    return (probabilities * (probabilities <= chosen)).sum(1) < _TAIL
