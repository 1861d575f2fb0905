"""Tells the user what is about to be trained on."""

import itertools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from megatron_ext.data.corpus import Corpus
from megatron_ext.data.prompts import Prompt
from megatron_ext.data.templating import Example

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def summarise(corpus: Corpus, counts: np.ndarray, draft_ids: np.ndarray, tokenizer: Any) -> str:
    """`counts` is `corpus.supervised_counts`, and `draft_ids` the draft vocabulary."""
    manifest, supervised = corpus.manifest, counts.sum()
    dropped = ", ".join(f"{count:,} ({reason})" for reason, count in manifest.dropped.items())
    lines = [
        f"Data: {len(corpus):,} conversations, {manifest.tokens:,} tokens, "
        f"{supervised:,} supervised ({supervised / manifest.tokens:.1%})",
        f"cut at data.max_length: {manifest.cut:,}; dropped: {dropped or 0}",
        *(f"skipped {problem}" for problem in manifest.first_broken),
        f"the draft vocabulary of {len(draft_ids):,} covers {counts[draft_ids].sum() / supervised:.1%} "
        "of supervised tokens",
        f"example, with [[supervised]] spans: {mark_supervised(corpus[0], tokenizer)}",
    ]
    return "\n  ".join(lines)


def mark_supervised(example: Example, tokenizer: Any, span_chars: int = 400) -> str:
    spans = []
    for supervised, pairs in itertools.groupby(zip(example.tokens, example.mask, strict=True), lambda pair: pair[1]):
        text = tokenizer.decode([token for token, _ in pairs])
        if len(text) > span_chars:
            text = f"{text[: span_chars // 2]} ... {text[-span_chars // 2 :]}"
        spans.append(f"[[{text}]]" if supervised else text)
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], "".join(spans))


def count_seen(prompts: Sequence[Prompt], corpus: Corpus) -> int:
    """How many of the prompts open a training conversation. The token where prompt and answer meet may differ."""
    wanted = [np.array(prompt.tokens, np.int32) for prompt in prompts]
    openings = [{tokens.tobytes(), tokens[:-1].tobytes()} for tokens in wanted]
    candidates = set().union(*openings)
    seen = candidates.intersection(example.tokens[: example.mask.argmax()].tobytes() for example in corpus)
    return sum(bool(opening & seen) for opening in openings)
