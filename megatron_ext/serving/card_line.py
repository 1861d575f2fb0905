"""Reads vLLM's launch line from a draft's card. Only the card has the number of draft tokens that was recommended."""

import json
import re
import shlex
from pathlib import Path

from megatron_ext.errors import UserError

_CARD = "README.md"
_OURS = "Trained with megatron-eagle"
_LINE = re.compile(r"^    vllm serve .*", re.MULTILINE)
_NO_LINE = re.compile(r"^    # vLLM: (.*)", re.MULTILINE)
_SPECULATION, _BY_LOAD = "--speculative-config", "num_speculative_tokens_per_batch_size"


def draft_flags(draft: Path, count: int | None = None) -> list[str]:
    """Returns the line's flags for the draft in that folder, without those that say how the target is loaded.

    A `count` replaces the card's number of draft tokens, at every load.
    """
    card = (draft / _CARD).read_text(encoding="utf-8")
    if not (line := _LINE.search(card)):
        reason = found[1] if (found := _NO_LINE.search(card)) else "its card has no line for vLLM."
        raise UserError(f"vLLM can't serve {draft}: {reason} See {draft / _CARD} for the other engines.")
    flags = [word for word in shlex.split(line[0])[3:] if word != "--trust-remote-code"]
    flags = flags[2:] if flags[0] == "--revision" else flags
    place = flags.index(_SPECULATION) + 1
    speculation = json.loads(flags[place]) | {"model": str(draft)}
    if count:
        speculation.pop(_BY_LOAD, None)
        speculation["num_speculative_tokens"] = count
    flags[place] = json.dumps(speculation)
    return flags


def draft_tokens_on_card(draft: Path) -> tuple[int | None, list[tuple[int, int, int]]]:
    """Returns the line's number of draft tokens, and its schedule by load. Another trainer's card gives neither."""
    card = (draft / _CARD).read_text(encoding="utf-8", errors="replace") if (draft / _CARD).is_file() else ""
    line = found[0] if _OURS in card and (found := _LINE.search(card)) else ""
    count = re.search(r'"num_speculative_tokens": (\d+)', line)
    loads = re.findall(r"\[(\d+), (\d+), (\d+)\]", line.partition(_BY_LOAD)[2].partition("}")[0])
    return int(count[1]) if count else None, [(int(fewest), int(most), int(tokens)) for fewest, most, tokens in loads]
