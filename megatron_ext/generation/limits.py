"""Limits the length of a prompt and its answer, and the number of requests that a server gets at once."""

import logging
from dataclasses import dataclass

from megatron_ext.data.chat.templating import ChatFormat
from megatron_ext.generation.config import GenerateConfig
from megatron_ext.generation.dialogue import Dialogue

logger = logging.getLogger(__name__)

_MOST_IN_FLIGHT = 512
"""The most concurrent requests. Each is an open file, and a process is often limited to 1,024 of those."""
_LEAST_IN_FLIGHT = 32


@dataclass(frozen=True)
class Limits:
    """The length limits on generation: the target's context, and `data.max_length`."""

    context: int
    max_length: int

    @property
    def prompt(self) -> int:
        """The length at which a prompt is too long, since the target could write nothing or training would keep
        nothing.
        """
        return min(self.context, self.max_length)

    def __str__(self) -> str:
        by_context = self.context <= self.max_length
        return f"the target's context of {self.context:,}" if by_context else f"data.max_length={self.max_length}"

    def request(self, dialogue: Dialogue, chat: ChatFormat) -> list[int]:
        """Returns the prompt for the dialogue's next answer. If the prompt is too long, it also ends the dialogue."""
        tokens = chat.request(dialogue.messages, dialogue.given)
        if len(tokens) >= self.prompt:
            dialogue.end_before(len(tokens))
            if not dialogue.messages:  # A given prompt that is too long is left out before generation starts.
                logger.warning("Self-written prompt %d fills %s, so it is left out.", dialogue.index + 1, self)
        return tokens


@dataclass
class Window:
    """The number of requests to keep in flight, which adapts between `least` and `most`.

    It doubles with each round of answers while they arrive well within the timeout. It shrinks when the server is full,
    which shows as slower answers or as retries.
    """

    size: int
    least: int
    most: int
    timeout_s: float
    _retried: int = 0

    @classmethod
    def for_server(cls, config: GenerateConfig, capacity: int | None = None) -> "Window":
        """Returns a server's window.

        `capacity` is how many requests the server can hold, if that is known. `generate.concurrency` fixes the size.
        """
        if fixed := config.concurrency:
            return cls(fixed, fixed, fixed, config.timeout_s)
        most = min(capacity or _MOST_IN_FLIGHT, _MOST_IN_FLIGHT)
        least = min(_LEAST_IN_FLIGHT, most)
        return cls(most if capacity else least, least, most, config.timeout_s)

    def note(self, seconds: float, retried: int) -> None:
        """Adapts the size, given one answer's latency and the total number of retries so far."""
        if retried > self._retried:
            wanted = self.size // 2
        else:
            wanted = self.size + 1 if seconds < self.timeout_s / 4 else self.size - 1
        self.size, self._retried = min(max(wanted, self.least), self.most), retried
