"""One conversation in the making: it says what it needs next from the model, and takes the reply."""

from dataclasses import dataclass, field
from typing import Any

from megatron_ext.data.messages import Conversation, Message
from megatron_ext.data.records import BadRecord
from megatron_ext.files import digest

_PROMPT_ATTEMPTS = 4


@dataclass(frozen=True)
class Reply:
    message: Message
    cut_off: bool


@dataclass
class Dialogue:
    index: int
    seed: int
    script: list[Message]
    """The given messages that are still to come, with an empty assistant message wherever an answer is wanted."""
    tools: list[Any] | None = None
    group: str | None = None
    messages: list[Message] = field(default_factory=list)
    cut_off: bool = False
    needs_prompt: bool = False
    requests: int = 0

    def __post_init__(self) -> None:
        self._advance()

    @property
    def done(self) -> bool:
        return not self.script and not self.needs_prompt

    @property
    def request_seed(self) -> int:
        return int(digest([self.seed, self.index, self.requests])[:7], 16)

    def take(self, reply: Reply) -> None:
        self.requests += 1
        if self.needs_prompt:
            prompt = reply.message["content"].strip()
            if prompt and (not reply.cut_off or self.requests == _PROMPT_ATTEMPTS):
                self.script = [{"role": "user", "content": prompt}, {"role": "assistant"}]
            self.needs_prompt = not self.script and self.requests < _PROMPT_ATTEMPTS
        else:
            self.messages.append(reply.message)
            self.cut_off = reply.cut_off
            # No later turn can follow a cut-off answer, or a tool call that nobody runs.
            self.script = [] if reply.cut_off or "tool_calls" in reply.message else self.script[1:]
        self._advance()

    def abandon(self) -> None:
        self.messages, self.script, self.needs_prompt = [], [], False

    def row(self) -> dict[str, Any]:
        row = {"index": self.index, "source": self.group, "messages": self.messages, "tools": self.tools}
        return {
            **{k: v for k, v in row.items() if v is not None},
            "finish_reason": "length" if self.cut_off else "stop",
        }

    def _advance(self) -> None:
        while self.script and self.script[0]["role"] != "assistant":
            self.messages.append(self.script.pop(0))


def script_of(conversation: Conversation) -> list[Message]:
    """The system and user messages. Given answers are replaced, so their tool results go too."""
    script: list[Message] = []
    for message in conversation.messages:
        if message["role"] in ("system", "user"):
            script += [message, {"role": "assistant"}] if message["role"] == "user" else [message]
    while script and script[-1]["role"] != "assistant":
        script.pop()
    if not script:
        raise BadRecord("there is no user message or prompt to answer")
    return script
