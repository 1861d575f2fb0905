"""The base class of the config's sections."""

from typing import Any


class Section:
    """Records the keys that a script assigns.

    An assigned value is the user's, even if the key had that value before.
    """

    __slots__ = ("_assigned",)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):
            super().__setattr__("_assigned", {*getattr(self, "_assigned", ()), name})
        super().__setattr__(name, value)

    def was_assigned(self, name: str) -> bool:
        return name in getattr(self, "_assigned", ())
