"""What the config's sections have in common."""

from typing import Any


class Section:
    """Notes the keys that a script assigns. Its value is then the user's, even if the key showed that value before."""

    __slots__ = ("_assigned",)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):
            super().__setattr__("_assigned", {*getattr(self, "_assigned", ()), name})
        super().__setattr__(name, value)

    def was_assigned(self, name: str) -> bool:
        return name in getattr(self, "_assigned", ())
