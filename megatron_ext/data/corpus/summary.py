"""Tells the user what is about to be trained on."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from megatron_ext.data.chat.rows import Example
from megatron_ext.data.config import Source
from megatron_ext.data.corpus.files import Manifest
from megatron_ext.data.corpus.finishing import describe_repeats
from megatron_ext.data.corpus.stored import Corpus
from megatron_ext.data.reading.omissions import describe
from megatron_ext.errors import printable


def summarise(
    corpus: Corpus, counts: np.ndarray, draft_ids: np.ndarray | None, tokenizer: Any, sources: Sequence[Source] = ()
) -> str:
    """Returns the data summary. `counts` are the supervised `token_counts`, and `draft_ids` is the draft vocabulary, if
    it is known.
    """
    manifest, supervised = corpus.manifest, corpus.supervised.sum()
    dropped = ", ".join(f"{count:,} ({reason})" for reason, count in manifest.dropped.items())
    rows = f"{len(corpus):,} conversations"
    if manifest.split:
        whole = manifest.records - sum(manifest.dropped.values())
        rows = f"{whole:,} conversations in {len(corpus):,} rows ({manifest.split:,} split, as their history changes)"
    with_images = len(corpus.images.rows_in(0, len(corpus)))
    lines = [
        f"Data: {rows}, {manifest.tokens:,} tokens, {supervised:,} supervised ({supervised / manifest.tokens:.1%})",
        f"cut at data.max_length: {manifest.cut:,}; dropped: {dropped or 0}",
        *([f"held out for evaluation: {manifest.held_out:,} (data.held_out)"] if manifest.held_out else []),
        *([f"images: {manifest.images:,}, in {with_images:,} rows"] if with_images else []),
        *_describe_ids(manifest),
        *describe_repeats(manifest),
        *(f"skipped {problem}" for problem in manifest.first_broken),
        *describe(manifest.left_out, sources),
        *(f"{count:,} record{'s' * (count > 1)}: {doubt}" for doubt, count in manifest.notes.items()),
    ]
    if draft_ids is not None:
        covered = counts[draft_ids].sum() / counts.sum()
        lines.append(f"the draft vocabulary of {len(draft_ids):,} covers {covered:.1%} of supervised tokens")
    example = mark_supervised(corpus[corpus.trained[0]], tokenizer, span_chars=400)
    lines.append(f"example, with [[supervised]] spans: {example}")
    return "\n  ".join(map(printable, lines))


def _describe_ids(manifest: Manifest) -> list[str]:
    if manifest.from_ids is None:
        return []
    from_text = manifest.records - sum(manifest.dropped.values()) - manifest.from_ids
    return [f"records read from their own token ids: {manifest.from_ids:,}; tokenised from their text: {from_text:,}"]


def sample_rows(corpus: Corpus, tokenizer: Any, count: int) -> str:
    """Returns the full text of evenly spaced training rows, each under the file and line that it came from."""
    indices = corpus.trained[np.unique(np.linspace(0, len(corpus.trained) - 1, count).round().astype(int))]
    rows = []
    for index in indices.tolist():
        example = corpus[index]
        title = f"--- {corpus.where(index)}: {len(example.tokens):,} tokens, {example.mask.sum():,} supervised"
        rows.append(f"{printable(title)}\n{printable(mark_supervised(example, tokenizer), keep='\n\t')}\n")
    return "\n".join(rows)


def spelt_out(key: Sequence[int] | np.ndarray, tokenizer: Any) -> str:
    """Decodes a row's or a prompt's `key`, showing a count in place of each image's tokens."""
    runs = ((is_image, list(run)) for is_image, run in itertools.groupby(key, lambda token: token < 0))
    return "".join(f"<{len(run):,} image tokens>" if is_image else tokenizer.decode(run) for is_image, run in runs)


def mark_supervised(example: Example, tokenizer: Any, span_chars: int | None = None) -> str:
    """Returns the row's text with `[[` and `]]` around the supervised spans.

    A span longer than `span_chars` is shortened in the middle.
    """
    spans = []
    for supervised, pairs in itertools.groupby(zip(example.key, example.mask, strict=True), lambda pair: pair[1]):
        text = spelt_out([token for token, _ in pairs], tokenizer)
        if span_chars and len(text) > span_chars:
            text = f"{text[: span_chars // 2]} ... {text[-span_chars // 2 :]}"
        spans.append(f"[[{text}]]" if supervised else text)
    return "".join(spans)
