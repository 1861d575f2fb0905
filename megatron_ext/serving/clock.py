"""Times a server on greedy answers, by the wall clock and with the engine's own counters."""

import re
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import httpx

from megatron_ext.errors import UserError, one_line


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
    limits = httpx.Limits(max_connections=concurrency, max_keepalive_connections=concurrency)
    with httpx.Client(base_url=url, timeout=timeout_s, limits=limits, trust_env=False) as client:

        def answer(prompt: list[int]) -> list[int]:
            response = client.post("/v1/completions", json={"prompt": prompt, "return_token_ids": True, **settings})
            if not response.is_success:
                raise UserError(f"vLLM refused a prompt: HTTP {response.status_code} {response.text[:300]}")
            return response.json()["choices"][0]["token_ids"]

        try:
            before, started = _counters(client), time.perf_counter()
            with ThreadPoolExecutor(concurrency) as pool:
                answers = list(pool.map(answer, prompts))
            seconds = time.perf_counter() - started
            return Timing(answers, seconds, *(now - then for now, then in zip(_counters(client), before, strict=True)))
        except httpx.HTTPError as error:
            raise UserError(f"vLLM stopped answering: {type(error).__name__} ({one_line(error)}).") from error


def _counters(client: httpx.Client) -> list[float]:
    """The rounds of speculation so far, and the accepted tokens. Both are 0 with no draft."""
    page = client.get("/metrics").raise_for_status().text
    patterns = (rf"^vllm:spec_decode_num_{name}_total\b.* (\S+)$" for name in ("drafts", "accepted_tokens"))
    return [sum(map(float, re.findall(pattern, page, re.MULTILINE))) for pattern in patterns]
