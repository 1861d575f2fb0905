"""The reason for which a draft is not swapped in."""

from typing import Literal

Remedy = Literal["restart", "replace", "retry"]


class Refusal(Exception):
    """A draft can't be swapped in. The `remedy` is to restart the server, to replace the draft, or to try again."""

    def __init__(self, reason: str, remedy: Remedy) -> None:
        super().__init__(reason, remedy)
        self.reason, self.remedy = reason, remedy
