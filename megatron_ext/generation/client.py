"""Posts requests to an OpenAI-compatible server, and tries again where that may help."""

import asyncio
import logging
import os
import time
from collections.abc import Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

import httpx

from megatron_ext.errors import UserError, one_line, require
from megatron_ext.generation.config import GenerateConfig

logger = logging.getLogger(__name__)

_WORTH_RETRYING = {408, 409, 425, 429}
_ABOUT_THE_PROMPT = {400, 413, 422}
_LONGEST_WAIT_S = 60
_TOOL_FLAGS = (
    "To answer prompts that have tools, start vLLM with --enable-auto-tool-choice --tool-call-parser NAME, or SGLang "
    "with --tool-call-parser NAME."
)


class Refused(UserError):
    """The server won't answer this one prompt, most often for its length."""


class Unanswered(UserError):
    """The server is down, or is not set up to answer."""


class Client:
    """The connections to `generate.server`."""

    def __init__(self, config: GenerateConfig) -> None:
        self._config = config
        self._key = os.environ.get(config.api_key_env, "").strip()
        require(self._key.isascii() and self._key.isprintable(), f"${config.api_key_env} holds no valid API key.")
        url = httpx.URL(str(config.server))
        self._url = url.copy_with(path="/v1") if url.path == "/" else url
        self._http = httpx.AsyncClient(
            base_url=self._url,
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            trust_env=(url.scheme, url.host) != ("http", "127.0.0.1"),  # No proxy reaches our loopback.
            timeout=None,  # Its own is for each read, so a server that drips bytes would never meet it.
            limits=httpx.Limits(max_connections=config.concurrency),
        )

    async def post[T](self, path: str, body: dict[str, Any], read: Callable[[Any], T], index: int) -> T:
        """`read` of the response for the prompt `index`. It raises `ValueError` to have the request sent again."""
        config = self._config
        for attempt in range(config.retries + 1):
            wait = 0.5 * 2 ** min(attempt, 7)
            try:
                async with asyncio.timeout(config.timeout_s):
                    response = await self._http.post(path, json=body)
                return read(response.raise_for_status().json())
            except Refused as refusal:
                raise self._refusal(index, str(refusal)) from None
            except httpx.HTTPStatusError:
                status = response.status_code
                problem = f"HTTP {status} {self._without_key(response.text)[:300]}"
                if "tools" in body and "--tool-call-parser" in response.text:
                    raise Unanswered(f"{self._refusal(index, problem)} {_TOOL_FLAGS}") from None
                if status in _ABOUT_THE_PROMPT:
                    raise self._refusal(index, problem) from None
                if status < 500 and status not in _WORTH_RETRYING:
                    break
                wait = seconds_to_wait(response.headers.get("Retry-After", ""), otherwise=wait)
            except TimeoutError:
                problem = f"no whole answer within generate.timeout_s={config.timeout_s:g}"
            except (httpx.HTTPError, ValueError, LookupError, TypeError, AttributeError) as error:
                problem = f"{type(error).__name__}: {self._without_key(one_line(error))}"
            if attempt < config.retries:
                logger.warning("Prompt %d: %s. Trying again.", index + 1, problem)
                await asyncio.sleep(min(wait, _LONGEST_WAIT_S))
        raise Unanswered(
            f"{self._url} did not answer prompt {index + 1}: {problem}. Check the server, generate.model and "
            f"${config.api_key_env}. The same command goes on from the answers so far."
        )

    async def close(self) -> None:
        await self._http.aclose()

    def _refusal(self, index: int, problem: str) -> Refused:
        return Refused(f"{self._url} refused prompt {index + 1}: {problem}.")

    def _without_key(self, text: str) -> str:
        return " ".join((text.replace(self._key, "[key]") if self._key else text).split())


def seconds_to_wait(retry_after: str, otherwise: float) -> float:
    """The header gives seconds or a date."""
    with suppress(ValueError):
        return max(0.0, float(retry_after))
    with suppress(ValueError, OverflowError):
        return max(0.0, parsedate_to_datetime(retry_after).timestamp() - time.time())
    return otherwise
