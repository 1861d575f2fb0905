"""Copies each call's token ids as they pass from vLLM's engine client to an endpoint. It does no other work there."""

import random
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from contextvars import ContextVar
from typing import Any

from .call_log import CallLog
from .records import KEPT_FIELDS, Call, Request

_OPT_OUT = b"x-draft-log"
_request: ContextVar[Request | None] = ContextVar("request", default=None)

Outputs = AsyncGenerator[Any, None]


class Tap:
    """Joins HTTP requests to the engine's outputs, and hands the finished calls to the log."""

    def __init__(self, log: CallLog, sample: float, model: str) -> None:
        self._log, self._sample, self._model = log, sample, model
        self._random = random.Random()  # vLLM seeds the global generator alike in every replica.

    def watch(self, scope: dict[str, Any], receive: Any) -> Any:
        """Decides whether this task's ASGI request is logged, and returns the `receive` to go on with."""
        request = self._chosen(scope)
        _request.set(request)  # A task may have inherited the request before it on the connection.
        if request is None:
            return receive

        async def receive_and_keep() -> Any:
            message = await receive()
            request.body.append(message.get("body", b""))
            return message

        return receive_and_keep

    def around(self, generate: Callable[..., Outputs]) -> Callable[..., Outputs]:
        """Returns the replacement for the engine client's `generate`."""

        def generate_and_log(prompt: Any, sampling_params: Any, *args: Any, **kwargs: Any) -> Outputs:
            outputs, request = generate(prompt, sampling_params, *args, **kwargs), _request.get()
            if request is None or not sampling_params.detokenize:  # A step of a beam search has no text.
                return outputs
            place, kind = request.generations, prompt.get("type") if isinstance(prompt, dict) else None
            request.generations += 1
            if kwargs.get("lora_request"):
                self._log.count("adapter")
            elif kind not in ("token", "multimodal"):
                self._log.count("no_token_ids")
            else:
                has_media = any(prompt.get("mm_placeholders", {}).values())
                call = Call(request, place, time.time(), self._model, sampling_params.temperature, has_media)
                return self._copied(outputs, call, sampling_params.output_kind.name == "DELTA")
            return outputs

        return generate_and_log

    def _chosen(self, scope: dict[str, Any]) -> Request | None:
        if scope.get("method") != "POST":
            return None
        endpoint = next(filter(scope["path"].endswith, KEPT_FIELDS), None)  # The path may begin with --root-path.
        opts_out = any(name == _OPT_OUT and value.lower() != b"on" for name, value in scope["headers"])
        return Request(endpoint) if endpoint and not opts_out and self._random.random() < self._sample else None

    async def _copied(self, outputs: Outputs, call: Call, are_deltas: bool) -> Outputs:
        """Yields the outputs. If the client hangs up, it closes them at once, so that vLLM aborts the request."""
        try:
            async with aclosing(outputs):
                async for output in outputs:
                    call.prompt_token_ids = call.prompt_token_ids or output.prompt_token_ids
                    for written in output.outputs:
                        choice = call.choices[written.index]
                        if not are_deltas:
                            choice.token_ids, choice.texts = [], []
                        choice.token_ids += written.token_ids
                        choice.texts.append(written.text)
                        choice.finish_reason, choice.stop_reason = written.finish_reason, written.stop_reason
                    yield output
        finally:
            if call.choices and all(choice.finish_reason != "error" for choice in call.choices.values()):
                self._log.add(call)
