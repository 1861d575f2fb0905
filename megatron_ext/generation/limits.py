"""How long a prompt and its answer may be, and how many requests a server is sent at once."""

import logging
from dataclasses import dataclass

from megatron_ext.data.chat.templating import ChatFormat
from megatron_ext.generation.config import GenerateConfig
from megatron_ext.generation.dialogue import Dialogue

logger = logging.getLogger(__name__)

_MOST_IN_FLIGHT = 512
"""Each request is an open file, and a process may often have only 1,024."""
_LEAST_IN_FLIGHT = 32


@dataclass(frozen=True)
class Limits:
    """The target's context, and `data.max_length`."""

    context: int
    max_length: int

    @property
    def prompt(self) -> int:
        """After a prompt this long, the target could write nothing, or training would keep nothing."""
        return min(self.context, self.max_length)

    def __str__(self) -> str:
        by_context = self.context <= self.max_length
        return f"the target's context of {self.context:,}" if by_context else f"data.max_length={self.max_length}"

    def request(self, dialogue: Dialogue, chat: ChatFormat) -> list[int]:
        """The prompt for the dialogue's next answer. If that is too long, the dialogue ends instead."""
        tokens = chat.request(dialogue.messages, dialogue.given)
        if len(tokens) >= self.prompt:
            dialogue.end_before(len(tokens))
            if not dialogue.messages:  # A given prompt would have been left out before any was answered.
                logger.warning("Self-written prompt %d fills %s, so it is left out.", dialogue.index + 1, self)
        return tokens


@dataclass
class Window:
    """The requests to keep in flight, from `least` to `most`.

    It doubles with each round of answers while they come well within the timeout. A full server queues requests, so
    they then take longer, or it turns some away.
    """

    size: int
    least: int
    most: int
    timeout_s: float
    _retried: int = 0

    @classmethod
    def for_server(cls, config: GenerateConfig, capacity: int | None = None) -> "Window":
        """`capacity` is what the server can hold, if that is known. `generate.concurrency` fixes the window."""
        if fixed := config.concurrency:
            return cls(fixed, fixed, fixed, config.timeout_s)
        most = min(capacity or _MOST_IN_FLIGHT, _MOST_IN_FLIGHT)
        least = min(_LEAST_IN_FLIGHT, most)
        return cls(most if capacity else least, least, most, config.timeout_s)

    def note(self, seconds: float, retried: int) -> None:
        """Takes the time of an answer, and the count of all requests that have had to be sent again."""
        if retried > self._retried:
            wanted = self.size // 2
        else:
            wanted = self.size + 1 if seconds < self.timeout_s / 4 else self.size - 1
        self.size, self._retried = min(max(wanted, self.least), self.most), retried
