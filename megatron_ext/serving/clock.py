"""Times a server on greedy answers, by the wall clock and with the engine's own counters."""

import re
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from megatron_ext.errors import UserError
from megatron_ext.serving.http import RequestFailed, Server


@dataclass(frozen=True)
class Timing:
    """One run through the prompts."""

    answers: list[list[int]]
    seconds: float
    rounds: float
    accepted: float

    @property
    def tokens_per_s(self) -> float:
        return sum(map(len, self.answers)) / self.seconds


def time_answers(
    url: str, prompts: Sequence[list[int]], concurrency: int, settings: dict[str, Any], timeout_s: float
) -> Timing:
    """Keeps `concurrency` requests in flight, each with the further fields `settings`."""
    with closing(Server(url, timeout_s)) as server:

        def answer(prompt: list[int]) -> list[int]:
            reply = server.post("/v1/completions", {"prompt": prompt, "return_token_ids": True, **settings})
            return reply["choices"][0]["token_ids"]

        try:
            before, started = _counters(server), time.perf_counter()
            with ThreadPoolExecutor(concurrency) as pool:
                answers = list(pool.map(answer, prompts))
            seconds = time.perf_counter() - started
            return Timing(answers, seconds, *(now - then for now, then in zip(_counters(server), before, strict=True)))
        except RequestFailed as failure:
            raise UserError(f"vLLM did not answer while it was timed: {failure}.") from failure


def _counters(server: Server) -> list[float]:
    """The rounds of speculation so far, and the accepted tokens. Both are 0 with no draft."""
    page = server.get("/metrics").text
    patterns = (rf"^vllm:spec_decode_num_{name}_total\b.* (\S+)$" for name in ("drafts", "accepted_tokens"))
    return [sum(map(float, re.findall(pattern, page, re.MULTILINE))) for pattern in patterns]
