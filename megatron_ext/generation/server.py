"""Answers dialogues through an OpenAI-compatible server."""

import asyncio
import itertools
import logging
import time
from collections.abc import Callable, Coroutine, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from megatron_ext.data.chat.images import OTHER_TOKENS, Images
from megatron_ext.data.chat.rendering import openai_tool
from megatron_ext.data.chat.templating import ChatFormat
from megatron_ext.data.reading.messages import CUT_OFF, Message, parse_message
from megatron_ext.data.reading.records import BadRecord
from megatron_ext.errors import UserError, require
from megatron_ext.generation.client import Client, Refused
from megatron_ext.generation.config import GenerateConfig
from megatron_ext.generation.dialogue import Dialogue, Reply, in_openai_form
from megatron_ext.generation.limits import Limits, Window
from megatron_ext.generation.sampling import Samplings, request_fields

logger = logging.getLogger(__name__)

_NO_IDS = (
    "The server returns no token ids, so training will tokenise the answers' text, which may not give the tokens that "
    "the model read and wrote. vLLM and SGLang return them (return_token_ids)."
)

type Capture = Callable[[list[int], Images, list[int]], None]
"""A callback, run in a thread, that gets the tokens of a prompt and its answer, their images, and the dialogue's
previous tokens.
"""


class RemoteModel:
    """Generates with the model named `model` on a server.

    `harmony` means that it is gpt-oss, which vLLM renders without the chat template.
    """

    def __init__(
        self,
        model: str,
        chat: ChatFormat,
        samplings: Samplings,
        limits: Limits,
        config: GenerateConfig,
        window: Window,
        skip_refused: bool,
        harmony: bool,
        capture: Capture | None = None,
    ) -> None:
        self._model, self._chat, self._samplings, self._limits, self._window = model, chat, samplings, limits, window
        self._skip_refused, self._harmony, self._capture = skip_refused, harmony, capture
        self._client, self._lack_of_ids_told = Client(config), False
        self._running: set[asyncio.Task[Dialogue]] = set()

    def finish(self, batches: Iterable[list[Dialogue]], poll: Callable[[], None]) -> Generator[Dialogue]:
        """Yields each dialogue once it is done, in any order. `poll` is called at least once a second."""
        dialogues, runner = itertools.chain.from_iterable(batches), asyncio.Runner()
        with ThreadPoolExecutor(1) as thread:  # The caller's thread may be running an event loop, as in a notebook.

            def run[T](work: Coroutine[Any, Any, T]) -> T:
                return thread.submit(runner.run, work).result()

            try:
                while (new := list(itertools.islice(dialogues, self._room))) or self._running:
                    yield from (task.result() for task in run(self._advance(new)))
                    poll()
            finally:
                run(self._drop_requests())
                thread.submit(runner.close).result()

    @property
    def _room(self) -> int:
        return max(self._window.size - len(self._running), 0)

    async def _advance(self, new: list[Dialogue]) -> list[asyncio.Task[Dialogue]]:
        """Starts the new dialogues, and returns any that finish within a second, with failures last."""
        self._running |= {asyncio.create_task(self._converse(dialogue)) for dialogue in new}
        done, self._running = await asyncio.wait(self._running, timeout=1, return_when=asyncio.FIRST_COMPLETED)
        return sorted(done, key=lambda task: task.exception() is not None)

    async def _drop_requests(self) -> None:
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)
        await self._client.close()

    async def _converse(self, dialogue: Dialogue) -> Dialogue:
        try:
            while not dialogue.done:
                chat = self._chat
                prompt = chat.user_opening() if dialogue.needs_prompt else self._limits.request(dialogue, chat)
                if dialogue.done:
                    break
                reply = await self._reply(dialogue, prompt)
                require(
                    not reply.prompt_ids or chat.holds_images(reply.prompt_ids, dialogue.messages),
                    f"The server gives the images of prompt {dialogue.index + 1} other tokens than the target's "
                    f"processor does here. {OTHER_TOKENS}.",
                )
                if self._capture and reply.prompt_ids and reply.ids and not dialogue.needs_prompt:
                    images = chat.images_in(reply.prompt_ids, dialogue.messages)
                    await asyncio.to_thread(self._capture, reply.prompt_ids + reply.ids, images, dialogue.last_ids)
                dialogue.take(reply)
        except Refused as refusal:
            if not self._skip_refused:
                raise UserError(f"{refusal} Fix the prompt, or set data.on_bad_record=skip.") from refusal
            logger.warning("%s It is skipped.", refusal)
            dialogue.abandon()
        return dialogue

    async def _reply(self, dialogue: Dialogue, prompt: list[int]) -> Reply:
        sampling = self._samplings.prompts if dialogue.needs_prompt else self._samplings.answers
        body = {"model": self._model, "seed": dialogue.request_seed, "return_token_ids": True}
        body |= request_fields(sampling)
        body["max_tokens"] = min(sampling.max_new_tokens, self._limits.context - len(prompt))
        if dialogue.needs_prompt or self._chat.is_plain(dialogue.messages, dialogue.given):
            path, body["prompt"] = "completions", prompt
        else:
            path, body = "chat/completions", body | self._chat_fields(dialogue)
        started = time.monotonic()
        reply = await self._client.post(path, body, lambda response: self._read(response, body), dialogue.index)
        self._window.note(time.monotonic() - started, self._client.retried)
        if not ((reply.prompt_ids and reply.ids) or dialogue.needs_prompt or self._lack_of_ids_told):
            self._lack_of_ids_told = True
            logger.warning(_NO_IDS)
        return reply

    def _chat_fields(self, dialogue: Dialogue) -> dict[str, Any]:
        given = dialogue.given
        arguments = self._chat.arguments | given.chat_template_kwargs
        fields = {
            "messages": [_for_request(message) for message in self._chat.history(dialogue.messages)],
            "tools": [tool if "function" in tool else openai_tool(tool) for tool in given.tools or []],
            "chat_template_kwargs": arguments,
            "reasoning_effort": given.reasoning_effort or (self._harmony and arguments.get("reasoning_effort")),
        }
        return {key: value for key, value in fields.items() if value}

    def _read(self, response: Any, body: dict[str, Any]) -> Reply:
        choice = response["choices"][0]
        message = _answer(choice["message"]) if "messages" in body else {"role": "assistant", "content": choice["text"]}
        prompt_ids = body.get("prompt") or response.get("prompt_token_ids") or choice.get("prompt_token_ids")
        ids = choice.get("token_ids") or choice.get("response_token_ids")  # The second name is SGLang's, in a chat.
        reason, are_ids = choice["finish_reason"], all(type(i) is int for i in [*(prompt_ids or []), *(ids or [])])
        if not (isinstance(message["content"], str | None) and are_ids) or reason in ("abort", "error"):
            raise ValueError("an aborted or malformed answer")
        if reason == "content_filter":
            raise Refused("its content filter stopped the answer")
        try:
            parse_message(message)
        except BadRecord as error:  # The message is null, or has a broken tool call. Its ids are still right.
            if not ids:
                raise Refused(f"in its answer, {error}") from None
            text = self._chat.tokeniser.decode(ids if reason in CUT_OFF else ids[:-1])
            message = {"role": "assistant", "content": text}
        return Reply(message | {"content": message["content"] or ""}, reason in CUT_OFF, prompt_ids, ids)


def _for_request(message: Message) -> Message:
    sent = ("role", "content", "name", "tool_call_id", "tool_calls", "reasoning_content")
    return {key: value for key, value in in_openai_form(message).items() if key in sent}


def _answer(given: Any) -> Message:
    extras = {
        "reasoning_content": given.get("reasoning_content") or given.get("reasoning"),
        "tool_calls": given.get("tool_calls"),
    }
    return {"role": "assistant", "content": given["content"]} | {k: v for k, v in extras.items() if v}
