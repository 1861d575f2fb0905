"""Picks out the flags of vLLM that change its results, which become part of the names of stored answers and states."""

import re
from collections.abc import Sequence

from megatron_ext.files import digest

_CHANGE_NO_RESULT = re.compile(
    r"""api-key | hf-token | download-dir | .*-parallel(-size)? | distributed-executor-backend | [tpd]p
    | gpu-memory-utilization | kv-cache-memory-bytes | cpu-offload-gb | swap-space | block-size | max-model-len
    | max-num-(seqs|batched-tokens) | enforce-eager | async-scheduling | enable-(prefix-caching|chunked-prefill)
    | compilation-config | cc | O\d? | .*cudagraph.* | disable-custom-all-reduce | .*\blog(ging)?\b.*""",
    re.VERBOSE,
)
"""vLLM's flags for memory, scheduling, logs and credentials. Any other flag is taken to matter."""
_PLAIN_VALUE = re.compile(r"[\w.]{0,16}")


def numerics_flags(words: Sequence[str]) -> str:
    """Returns the flags that may change a result, in one spelling and order. A long value is replaced by its digest."""
    values: dict[str, list[str]] = {}
    flag = ""
    for word in map(str, words):
        if re.match(r"--?[A-Za-z]", word):
            flag, _, value = word.lstrip("-").partition("=")
            flag = flag.replace("_", "-")
            values[flag] = [value] if value else []
        else:
            values.setdefault(flag, []).append(word)
    told = []
    for flag, given in sorted(values.items()):
        if not _CHANGE_NO_RESULT.fullmatch(flag.removeprefix("no-").partition(".")[0]):
            told += [f"--{flag}", *(value if _PLAIN_VALUE.fullmatch(value) else digest(value) for value in given)]
    return " ".join(told)
