"""Posts requests to an OpenAI-compatible server, and retries those that may then succeed."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

import httpx

from megatron_ext.errors import UserError, one_line
from megatron_ext.generation.config import GenerateConfig
from megatron_ext.serving.http import RequestFailed, Server

logger = logging.getLogger(__name__)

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
    """Sends requests to `generate.server`."""

    def __init__(self, config: GenerateConfig) -> None:
        self._config = config
        self.retried = 0
        """The number of retries so far."""
        url = httpx.URL(str(config.server))
        url = url.copy_with(path="/v1") if url.path == "/" else url
        # httpx's timeout applies to each read, so a server that trickles bytes would never reach it. `post` has its
        # own.
        self._server = Server(str(url), None, config.api_key_env, "generate", proxied=True)

    async def post[T](self, path: str, body: dict[str, Any], read: Callable[[Any], T], index: int) -> T:
        """Posts the request for prompt `index`, and returns `read(response)`.

        `read` can raise `ValueError` to have the request retried.
        """
        config, server = self._config, self._server
        for attempt in range(config.retries + 1):
            wait = 0.5 * 2 ** min(attempt, 7)
            try:
                async with asyncio.timeout(config.timeout_s):
                    return read(await server.post_async(path, body))
            except Refused as refusal:
                raise self._refusal(index, server.without_key(str(refusal))) from None
            except RequestFailed as failure:
                problem = str(failure)
                if (response := failure.response) is not None:
                    if "tools" in body and "--tool-call-parser" in response.text:
                        raise Unanswered(f"{self._refusal(index, problem)} {_TOOL_FLAGS}") from None
                    if response.status_code in _ABOUT_THE_PROMPT:
                        raise self._refusal(index, problem) from None
                    wait = seconds_to_wait(response.headers.get("Retry-After", ""), otherwise=wait)
                if not failure.is_worth_retrying:
                    break
            except TimeoutError:
                problem = f"no whole answer within generate.timeout_s={config.timeout_s:g}"
            except (ValueError, LookupError, TypeError, AttributeError) as error:
                problem = f"{type(error).__name__}: {server.without_key(one_line(error))}"
            if attempt < config.retries:
                self.retried += 1
                logger.warning("Prompt %d: %s. Trying again.", index + 1, problem)
                await asyncio.sleep(min(wait, _LONGEST_WAIT_S))
        raise Unanswered(
            f"{server.url} did not answer prompt {index + 1}: {problem}. Check the server and generate.model. "
            "The same command resumes, and keeps the answers so far."
        )

    async def close(self) -> None:
        await self._server.close_async()

    def _refusal(self, index: int, problem: str) -> Refused:
        return Refused(f"{self._server.url} refused prompt {index + 1}: {problem}.")


def seconds_to_wait(retry_after: str, otherwise: float) -> float:
    """Parses a Retry-After header, which gives seconds or a date. Returns `otherwise` if it gives neither."""
    with suppress(ValueError):
        return max(0.0, float(retry_after))
    with suppress(ValueError, OverflowError):
        return max(0.0, parsedate_to_datetime(retry_after).timestamp() - time.time())
    return otherwise
