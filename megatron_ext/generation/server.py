"""Answers dialogues through an OpenAI-compatible server."""

import logging
import os
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any

import httpx

from megatron_ext.data.templating import ChatFormat
from megatron_ext.errors import UserError, one_line, require
from megatron_ext.generation.config import GenerateConfig
from megatron_ext.generation.dialogue import Dialogue, Reply

logger = logging.getLogger(__name__)

_WORTH_RETRYING = {408, 409, 425, 429}
_ABOUT_THE_PROMPT = {400, 413, 422}
_LONGEST_WAIT_S = 60


class _Refused(UserError):
    """The server won't take this one prompt, most often for its length."""


class RemoteModel:
    def __init__(self, model: str, chat: ChatFormat, config: GenerateConfig, skip_refused: bool) -> None:
        self._skip_refused = skip_refused
        self._model, self._chat, self._config = model, chat, config
        self._key = os.environ.get(config.api_key_env, "").strip()
        require(self._key.isascii() and self._key.isprintable(), f"${config.api_key_env} holds no valid API key.")
        url = httpx.URL(str(config.server))
        self._url = url.copy_with(path="/v1") if url.path == "/" else url

    def finish(self, dialogues: Iterable[Dialogue]) -> Iterator[Dialogue]:
        """Yields each dialogue once it is done, in any order."""
        config = self._config
        finished: queue.Queue[Future[Dialogue]] = queue.Queue()
        with httpx.Client(
            base_url=self._url,
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=config.timeout_s,
            limits=httpx.Limits(max_connections=config.concurrency),
        ) as client:
            running = 0
            for dialogue in dialogues:
                if running == config.concurrency:
                    running -= 1
                    yield finished.get().result()
                # Daemon threads, so that an error or a preemption doesn't wait for the answers in flight.
                threading.Thread(target=self._converse, args=(client, dialogue, finished), daemon=True).start()
                running += 1
            for _ in range(running):
                yield finished.get().result()

    def _converse(self, client: httpx.Client, dialogue: Dialogue, finished: queue.Queue[Future[Dialogue]]) -> None:
        outcome: Future[Dialogue] = Future()
        try:
            while not dialogue.done:
                self._converse_once(client, dialogue)
            outcome.set_result(dialogue)
        except Exception as error:
            outcome.set_exception(error)
        finished.put(outcome)

    def _converse_once(self, client: httpx.Client, dialogue: Dialogue) -> None:
        try:
            dialogue.take(self._reply(client, dialogue))
        except _Refused as refusal:
            if not self._skip_refused:
                raise UserError(f"{refusal} Mend the prompt, or set data.on_bad_record=skip.") from refusal
            logger.warning("%s It is skipped.", refusal)
            dialogue.abandon()

    def _reply(self, client: httpx.Client, dialogue: Dialogue) -> Reply:
        config = self._config
        body: dict[str, Any] = {"model": self._model, "seed": dialogue.request_seed}
        if dialogue.needs_prompt:
            body |= {"prompt": self._chat.user_opening(), "temperature": 1.0, "max_tokens": config.max_prompt_tokens}
            return self._post(client, "completions", body, lambda choice: {"content": choice["text"]}, dialogue.index)
        body |= {"messages": dialogue.messages, "max_tokens": config.max_new_tokens}
        body |= {"temperature": config.temperature, "top_p": config.top_p}
        extras = {"tools": dialogue.tools, "chat_template_kwargs": self._chat.arguments}
        body |= {key: value for key, value in extras.items() if value}
        return self._post(client, "chat/completions", body, _answer, dialogue.index)

    def _post(self, client: httpx.Client, path: str, body: Any, message: Callable[[Any], Any], index: int) -> Reply:
        for attempt in range(self._config.retries + 1):
            wait = 0.5 * 2**attempt
            try:
                response = client.post(path, json=body).raise_for_status()
                choice = response.json()["choices"][0]
                reply = Reply(message(choice), cut_off=choice["finish_reason"] == "length")
                if isinstance(reply.message["content"], str) and choice["finish_reason"] not in ("abort", "error"):
                    return reply
                problem = "an aborted or malformed answer"
            except httpx.HTTPStatusError as error:
                status, asked = error.response.status_code, error.response.headers.get("Retry-After", "")
                problem = f"HTTP {status} {self._without_key(error.response.text)[:300]}"
                if status in _ABOUT_THE_PROMPT:
                    raise _Refused(f"{self._url} refused prompt {index + 1}: {problem}.") from None
                if status < 500 and status not in _WORTH_RETRYING:
                    break
                wait = float(asked) if asked.isdecimal() else wait
            except (httpx.HTTPError, ValueError, LookupError, TypeError, AttributeError) as error:
                problem = f"{type(error).__name__}: {self._without_key(one_line(error))}"
            if attempt < self._config.retries:
                logger.warning("Prompt %d: %s. Trying again.", index + 1, problem)
                time.sleep(min(wait, _LONGEST_WAIT_S))
        raise UserError(
            f"{self._url} did not answer prompt {index + 1}: {problem}. Check the server, generate.model and "
            f"${self._config.api_key_env}. The same command goes on from the answers so far."
        )

    def _without_key(self, text: str) -> str:
        return " ".join((text.replace(self._key, "[key]") if self._key else text).split())


def _answer(choice: Any) -> dict[str, Any]:
    given = choice["message"]
    extras = {
        "reasoning_content": given.get("reasoning_content") or given.get("reasoning"),
        "tool_calls": given.get("tool_calls"),
    }
    return {"role": "assistant", "content": given["content"] or ""} | {k: v for k, v in extras.items() if v}
