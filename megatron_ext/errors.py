"""The two ways in which a run ends early without a traceback."""

from collections.abc import Sequence


class UserError(Exception):
    """Bad input. The message names the cause and the mend."""


class Interrupted(Exception):
    """The run was asked to stop. What it finished is on disk, and the same command resumes it."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def require_choice(key: str, value: object, choices: Sequence[object]) -> None:
    require(value in choices, f"{key}={value} is not one of {', '.join(map(str, choices))}.")


def require_at_least(least: float, section: str, config: object, *names: str) -> None:
    """Checks the named fields of a config section. A field that is null passes."""
    for name in names:
        value = getattr(config, name)
        require(value is None or least <= value < float("inf"), f"{section}.{name}={value} must be {least} or more.")


def require_positive(section: str, config: object, *names: str) -> None:
    """Checks the named fields of a config section. A field that is null passes."""
    for name in names:
        value = getattr(config, name)
        require(value is None or 0 < value < float("inf"), f"{section}.{name}={value} must be a number above 0.")


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split()) or type(error).__name__
