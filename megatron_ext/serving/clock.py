"""Times a server by the wall clock and with the engine's own counters."""

import re
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from megatron_ext.errors import UserError
from megatron_ext.serving.http import RequestFailed, Server
from megatron_ext.serving.prompts import EnginePrompt


@dataclass(frozen=True)
class Request:
    """A prompt, and how to sample its answer."""

    prompt: EnginePrompt
    settings: dict[str, Any]

    def with_settings(self, **settings: Any) -> "Request":
        return Request(self.prompt, self.settings | settings)


@dataclass(frozen=True)
class Timing:
    """The results of one timed pass over the prompts."""

    answers: list[list[int]]
    seconds: float
    rounds: float
    accepted: float

    @property
    def tokens_per_s(self) -> float:
        return sum(map(len, self.answers)) / self.seconds


def time_answers(url: str, requests: Sequence[Request], concurrency: int, timeout_s: float) -> Timing:
    """Times the server's answers to the requests, keeping `concurrency` of them in flight."""
    posts = [request.prompt.request(request.settings) for request in requests]  # Images are read before timing starts.
    with closing(Server(url, timeout_s)) as server:

        def answer(request: Request, post: tuple[str, dict[str, Any]]) -> list[int]:
            reply = server.post(*post)
            request.prompt.require_read(reply, url)
            return reply["choices"][0]["token_ids"]

        try:
            before, started = _counters(server), time.perf_counter()
            with ThreadPoolExecutor(concurrency) as pool:
                answers = list(pool.map(answer, requests, posts))
            seconds = time.perf_counter() - started
            return Timing(answers, seconds, *(now - then for now, then in zip(_counters(server), before, strict=True)))
        except RequestFailed as failure:
            raise UserError(f"vLLM did not answer while it was timed: {failure}.") from failure


def _counters(server: Server) -> list[float]:
    """Returns vLLM's counts of drafts and of accepted draft tokens so far. Both are 0 without a draft model."""
    page = server.get("/metrics").text
    patterns = (rf"^vllm:spec_decode_num_{name}_total\b.* (\S+)$" for name in ("drafts", "accepted_tokens"))
    return [sum(map(float, re.findall(pattern, page, re.MULTILINE))) for pattern in patterns]
