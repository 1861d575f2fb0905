"""Settings for reading and tokenising conversations."""

from dataclasses import dataclass, field, fields
from typing import Any

from megatron_ext.errors import require, require_at_least, require_choice, require_positive


@dataclass(frozen=True)
class Source:
    """A file, folder, glob or hub dataset. An epoch sees its conversations `weight` times."""

    path: str
    weight: float = 1.0
    split: str = "train"
    subset: str | None = None


@dataclass
class DataConfig:
    train: Any = None
    eval: Any = None
    split: str = "train"
    eval_split: str = "test"
    subset: str | None = None
    max_length: int = 4096
    max_record_chars: int = 4_000_000
    on_bad_record: str = "stop"
    chat_template: str | None = None
    template_args: dict[str, Any] = field(default_factory=dict)
    workers: int | None = None
    cache_dir: str | None = None

    def __post_init__(self) -> None:
        require_at_least(2, "data", self, "max_length")
        require_positive("data", self, "max_record_chars", "workers")
        require_choice("data.on_bad_record", self.on_bad_record, ["stop", "skip"])
        self.train_sources()
        self.eval_sources()

    def train_sources(self) -> list[Source]:
        return self.sources("data.train", self.train, self.split)

    def eval_sources(self) -> list[Source]:
        return self.sources("data.eval", self.eval, self.eval_split)

    def sources(self, key: str, value: Any, split: str) -> list[Source]:
        """Understands a path, a mapping of `Source` fields, or a list of either."""
        known = [item.name for item in fields(Source)]
        sources = []
        for entry in [] if value is None else value if isinstance(value, list) else [value]:
            given = entry if isinstance(entry, dict) else {"path": entry}
            path, weight = given.get("path"), given.get("weight", 1)
            require(set(given) <= set(known), f"{key}: {entry} may have only the keys {', '.join(known)}.")
            require(path and isinstance(path, str), f"{key}: {entry!r} needs a path to a file, glob or hub dataset.")
            require(isinstance(weight, int | float) and 0 < weight < 1e6, f"{key}: weight {weight} must be above 0.")
            sources.append(Source(**{"split": split, "subset": self.subset, **given}))
        return sources
