"""What the call log keeps of a request and its answers. docs/formats.md describes a record."""

import json
import re
from collections import defaultdict
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

FORMAT_VERSION = 1
VERSION_FIELD = "megatron_eagle_call"
"""The first field of every record."""

_OF_ANY_PROMPT = ("add_special_tokens", "truncate_prompt_tokens")
_OF_ANY_CHAT: tuple[str, ...] = ("tools", "tool_choice", "chat_template", "chat_template_kwargs", *_OF_ANY_PROMPT)
_OF_ANY_CHAT += ("mm_processor_kwargs", "media_io_kwargs", "add_generation_prompt", "continue_final_message")
KEPT_FIELDS = {
    "/v1/chat/completions": ("messages", "documents", "reasoning_effort", *_OF_ANY_CHAT),
    "/v1/completions": ("prompt", "suffix", *_OF_ANY_PROMPT),
    "/v1/responses": ("input", "instructions", "reasoning", "previous_input_messages", *_OF_ANY_CHAT),
    "/v1/messages": ("messages", "system", "thinking", "output_config", *_OF_ANY_CHAT),
}
"""The fields of each endpoint's request that shape the prompt. Any other may hold a key or a user's id."""
_SHOWN_TOOLS = (None, "function", "custom", "namespace")
"""The types of the tools that the model is shown. A built-in tool may have the headers for an MCP server."""
_URL_WITH_A_KEY = re.compile(r'"\w*url":"(?:https?|ftp)://(?:[^"/]*@|[^"]*\?)', re.IGNORECASE)
_BYTES_A_TOKEN = 40


class SignedUrl(Exception):
    """An image's URL has a password or a query, which may be a key. The call is of no use without that URL."""


@dataclass
class Request:
    """An HTTP request that is to be logged."""

    endpoint: str
    body: list[bytes] = field(default_factory=list)
    generations: int = 0
    """The number of prompts that it has given the engine so far."""
    _fields: dict[str, Any] | None = None

    def fields_for(self, place: int) -> dict[str, Any] | None:
        """Returns the fields from which that prompt of the request was built, or None if they aren't text."""
        if self._fields is None:
            self._fields = _kept_fields(self.endpoint, json.loads(b"".join(self.body)))
        if self.endpoint != "/v1/completions":
            return None if place else self._fields  # A later prompt has the result of a built-in tool.
        prompts = self._fields.get("prompt")
        prompt = prompts[place] if isinstance(prompts, list) else prompts
        return self._fields | {"prompt": prompt} if isinstance(prompt, str) else None


@dataclass
class Choice:
    """One answer, as far as the engine has written it."""

    token_ids: list[int] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    finish_reason: str | None = None
    stop_reason: int | str | None = None


@dataclass
class Call:
    """One prompt that the engine read, and its answers."""

    request: Request
    place: int
    """The prompt's place among those of its request."""
    time: float
    model: str
    temperature: float
    has_media: bool
    prompt_token_ids: list[int] = field(default_factory=list)
    choices: defaultdict[int, Choice] = field(default_factory=lambda: defaultdict(Choice))

    def size(self) -> int:
        """Returns about how many bytes of memory the call holds. A request's body counts for its first prompt."""
        tokens = len(self.prompt_token_ids) + sum(len(choice.token_ids) for choice in self.choices.values())
        return _BYTES_A_TOKEN * tokens + (0 if self.place else sum(map(len, self.request.body)))

    def line(self) -> bytes:
        record = {
            VERSION_FIELD: FORMAT_VERSION,
            "time": datetime.fromtimestamp(self.time, UTC).isoformat(timespec="seconds"),
            "endpoint": self.request.endpoint,
            "model": self.model,
            "temperature": self.temperature,
            "has_media": self.has_media,
            "request": self.request.fields_for(self.place),
            "prompt_token_ids": self.prompt_token_ids,
            "choices": [_written(self.choices[index]) for index in sorted(self.choices)],
        }
        text = json.dumps(record, ensure_ascii=False, separators=(",", ":"))
        if self.has_media and _URL_WITH_A_KEY.search(text):
            raise SignedUrl
        return f"{text}\n".encode(errors="backslashreplace")  # Half of a surrogate pair becomes its JSON escape.


def _written(choice: Choice) -> dict[str, Any]:
    return {
        "text": "".join(choice.texts),
        "token_ids": choice.token_ids,
        "finish_reason": choice.finish_reason or "abort",
        "stop_reason": choice.stop_reason,
    }


def _kept_fields(endpoint: str, body: dict[str, Any]) -> dict[str, Any]:
    fields = {name: body[name] for name in KEPT_FIELDS[endpoint] if body.get(name) is not None}
    if "tools" in fields:
        fields["tools"] = [tool for tool in body["tools"] if tool.get("type") in _SHOWN_TOOLS or "input_schema" in tool]
    if body.get("previous_response_id"):  # The id itself would fetch that response from the server.
        fields["previous_response_id"] = True
    return fields
