"""The two exceptions that end a run without a traceback, and the checks that raise `UserError`."""

import re
from collections.abc import Callable, Sequence

# Matches control characters, and the marks that reverse the direction of the text after them.
_ACTS_ON_A_TERMINAL = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class UserError(Exception):
    """The user's input is wrong. The message names the cause and the fix."""

    def __str__(self) -> str:
        """Escapes control characters, since the message goes to a terminal and may quote any key or file name."""
        return printable(super().__str__(), keep="\n\t")


class Interrupted(Exception):
    """The run was asked to stop. Its finished work is on disk, and the same command resumes it."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def require_choice(key: str, value: object, choices: Sequence[object]) -> None:
    require(value in choices, f"{key}={value} is not one of {', '.join(map(str, choices))}.")


def require_at_least(least: float, section: str, config: object, *names: str) -> None:
    _require_each(section, config, names, lambda value: least <= value < float("inf"), f"{least} or more")


def require_positive(section: str, config: object, *names: str) -> None:
    _require_each(section, config, names, lambda value: 0 < value < float("inf"), "a number above 0")


def require_at_most(most: float, section: str, config: object, *names: str) -> None:
    _require_each(section, config, names, lambda value: value <= most, f"at most {most:,}")


def _require_each(section: str, config: object, names: Sequence[str], fits: Callable[[float], bool], rule: str) -> None:
    """Checks the named fields of a config section. A field that is null passes."""
    for name in names:
        value = getattr(config, name)
        require(value is None or fits(value), f"{section}.{name}={value} must be {rule}.")
        overflows = isinstance(value, int) and value > 10**18  # torch and numpy count in 64 bits.
        require(not overflows, f"{section}.{name}={value} must be at most {10**18:,}.")


def printable(text: str, keep: str = "") -> str:
    """Escapes, as in `\\x1b`, each character that a terminal would act on, except those in `keep`."""
    return _ACTS_ON_A_TERMINAL.sub(lambda match: match[0] if match[0] in keep else ascii(match[0])[1:-1], text)


def one_line(error: BaseException) -> str:
    return printable(" ".join(str(error).split())) or type(error).__name__
