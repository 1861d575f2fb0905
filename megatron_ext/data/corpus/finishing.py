"""Finishes a tokenised corpus by merging its logged calls and finding its shared prefixes."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path

from megatron_ext.data.corpus.files import CorpusWriter, Manifest
from megatron_ext.data.corpus.held_out import read_held_out
from megatron_ext.data.corpus.images import IMAGES_FOLDER
from megatron_ext.data.corpus.merging import Merger
from megatron_ext.data.corpus.sharing import find_prefixes
from megatron_ext.data.corpus.stored import Corpus
from megatron_ext.files import clear_abandoned, staging
from megatron_ext.monitoring.progress import progress

_ROWS_BETWEEN_POLLS = 1024


@progress("merging repeated conversations and finding shared prefixes")
def finish_corpus(writer: CorpusWriter, folder: Path, groups: Sequence[int], poll: Callable[[], None]) -> None:
    """Merges the rows, finds their shared prefixes and seals the corpus.

    `groups` are the sources' `weight_groups`. After a kill this step starts over, but nothing is tokenised again.
    """
    writer.commit()
    calls, poll = Corpus(folder), _now_and_then(poll)
    merger = Merger(calls, groups, poll)
    if not merger.changes_anything:
        _seal(writer, calls, poll)
        return
    clear_abandoned(folder.parent)
    with staging(folder) as staged, closing(CorpusWriter(staged)) as merged:
        for row, example in merger.rows():
            merged.append(example, int(calls.sources[row]), calls.where(row))
        for prompt in read_held_out(folder):
            poll()
            merged.hold_out(prompt.line())
            for image in prompt.images:
                image.kept_in(staged / IMAGES_FOLDER)
        merged.commit()
        _carry_over(calls.manifest, merged.manifest)
        corpus = Corpus(staged)
        merged.manifest.merged = len(calls) - len(corpus)
        merged.manifest.repeated_tokens = int(calls.supervised.sum() - corpus.supervised.sum())
        _seal(merged, corpus, poll)


def describe_repeats(manifest: Manifest) -> list[str]:
    """Returns the data summary's lines about merged calls, repeated answers and shared prefixes."""
    lines = []
    if manifest.merged:
        lines.append(f"merged: {manifest.merged:,} calls that a longer one continues, or that were logged twice")
    if manifest.repeated_tokens:
        lines.append(f"repeated: {manifest.repeated_tokens:,} tokens of answers, which are trained on once")
    if manifest.shared_tokens:
        fraction = manifest.shared_tokens / manifest.tokens
        lines.append(f"shared: {manifest.shared_tokens:,} tokens ({fraction:.1%}) are the beginning of another row too")
    return lines


def _seal(writer: CorpusWriter, corpus: Corpus, poll: Callable[[], None]) -> None:
    writer.store_prefixes(find_prefixes(corpus, poll))
    writer.finish()


def _carry_over(old: Manifest, new: Manifest) -> None:
    """Copies the counts of records to the new manifest. Those are all the fields that writing its rows has not set."""
    for name, blank in vars(Manifest()).items():
        if getattr(new, name) == blank:
            setattr(new, name, getattr(old, name))


def _now_and_then(poll: Callable[[], None]) -> Callable[[], None]:
    """Wraps `poll` so that it runs only once in many calls, since a poll may cost more than a row does."""
    calls = itertools.count(1)
    return lambda: None if next(calls) % _ROWS_BETWEEN_POLLS else poll()
