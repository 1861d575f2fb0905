"""Answers dialogues through an OpenAI-compatible server."""

import logging
import os
import queue
import threading
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from typing import Any

import httpx

from megatron_ext.data.messages import CUT_OFF, Message, parse_message
from megatron_ext.data.records import BadRecord
from megatron_ext.data.rendering import served_tool
from megatron_ext.data.templating import ChatFormat
from megatron_ext.errors import UserError, one_line, require
from megatron_ext.generation.config import GenerateConfig
from megatron_ext.generation.dialogue import Dialogue, Reply, in_openai_form
from megatron_ext.generation.sampling import Samplings, request_fields

logger = logging.getLogger(__name__)

_WORTH_RETRYING = {408, 409, 425, 429}
_ABOUT_THE_PROMPT = {400, 413, 422}
_LONGEST_WAIT_S = 60
_TOOL_FLAGS = (
    "To answer prompts that have tools, start vLLM with --enable-auto-tool-choice --tool-call-parser NAME, or SGLang "
    "with --tool-call-parser NAME."
)
_NO_IDS = (
    "The server returns no token ids, so training will tokenise the answers' text, which may not give the tokens that "
    "the model read and wrote. vLLM returns them (return_token_ids)."
)


class _Refused(UserError):
    """The server won't take this one prompt, most often for its length."""


class RemoteModel:
    """A server's model, named `model`. `harmony` says that it is gpt-oss, which vLLM renders without the template."""

    def __init__(
        self,
        model: str,
        chat: ChatFormat,
        samplings: Samplings,
        config: GenerateConfig,
        skip_refused: bool,
        harmony: bool,
    ) -> None:
        self._model, self._chat, self._samplings, self._config = model, chat, samplings, config
        self._skip_refused, self._harmony = skip_refused, harmony
        self._lack_of_ids_told = threading.Lock()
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
        chat, sampling = self._chat, self._samplings.prompts if dialogue.needs_prompt else self._samplings.answers
        body = {"model": self._model, "seed": dialogue.request_seed, "return_token_ids": True}
        body |= request_fields(sampling)
        if dialogue.needs_prompt:
            return self._post(client, "completions", body | {"prompt": chat.user_opening()}, dialogue.index)
        if chat.is_plain(dialogue.messages, dialogue.given):
            path, body = "completions", body | {"prompt": chat.request(dialogue.messages, dialogue.given)}
        else:
            path, body = "chat/completions", body | self._chat_fields(dialogue)
        reply = self._post(client, path, body, dialogue.index)
        if not (reply.prompt_ids and reply.ids) and self._lack_of_ids_told.acquire(blocking=False):
            logger.warning(_NO_IDS)
        return reply

    def _chat_fields(self, dialogue: Dialogue) -> dict[str, Any]:
        given = dialogue.given
        arguments = self._chat.arguments | given.chat_template_kwargs
        fields = {
            "messages": [_for_request(message) for message in self._chat.history(dialogue.messages)],
            "tools": [tool if "function" in tool else served_tool(tool) for tool in given.tools or []],
            "chat_template_kwargs": arguments,
            "reasoning_effort": given.reasoning_effort or (self._harmony and arguments.get("reasoning_effort")),
        }
        return {key: value for key, value in fields.items() if value}

    def _post(self, client: httpx.Client, path: str, body: Any, index: int) -> Reply:
        for attempt in range(self._config.retries + 1):
            wait = 0.5 * 2**attempt
            try:
                if reply := self._read(client.post(path, json=body).raise_for_status().json(), body):
                    return reply
                problem = "an aborted or malformed answer"
            except httpx.HTTPStatusError as error:
                status, asked = error.response.status_code, error.response.headers.get("Retry-After", "")
                problem = f"HTTP {status} {self._without_key(error.response.text)[:300]}"
                if "tools" in body and "--tool-call-parser" in error.response.text:
                    raise UserError(f"{self._url} refused prompt {index + 1}: {problem}. {_TOOL_FLAGS}") from None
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

    def _read(self, response: Any, body: Any) -> Reply | None:
        """None if the server gave up on the answer, or it is no text."""
        choice = response["choices"][0]
        message = _answer(choice["message"]) if "messages" in body else {"role": "assistant", "content": choice["text"]}
        if not isinstance(message["content"], str) or choice["finish_reason"] in ("abort", "error"):
            return None
        prompt_ids, ids = body.get("prompt") or response.get("prompt_token_ids"), choice.get("token_ids")
        if not all(type(token) is int for token in [*(prompt_ids or []), *(ids or [])]):
            return None
        cut_off = choice["finish_reason"] in CUT_OFF
        try:
            parse_message(message)
        except BadRecord:  # The model wrote a broken tool call, or was cut off in one.
            if not ids:
                raise _Refused(f"{self._url} answered a prompt with a tool call that can't be read.") from None
            message = {"role": "assistant", "content": self._chat.tokeniser.decode(ids if cut_off else ids[:-1])}
        return Reply(message, cut_off, prompt_ids, ids)

    def _without_key(self, text: str) -> str:
        return " ".join((text.replace(self._key, "[key]") if self._key else text).split())


def _for_request(message: Message) -> Message:
    sent = ("role", "content", "name", "tool_call_id", "tool_calls", "reasoning_content")
    return {key: value for key, value in in_openai_form(message).items() if key in sent}


def _answer(given: Any) -> Message:
    extras = {
        "reasoning_content": given.get("reasoning_content") or given.get("reasoning"),
        "tool_calls": given.get("tool_calls"),
    }
    return {"role": "assistant", "content": given["content"] or ""} | {k: v for k, v in extras.items() if v}
