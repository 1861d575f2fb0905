"""Settings for reading and tokenising conversations."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from megatron_ext.data.reading.fields import IN_MESSAGE, IN_RECORD, ROLES, Names
from megatron_ext.errors import require, require_at_least, require_at_most, require_choice, require_positive
from megatron_ext.sections import Section

_MOST_PIXELS = 178_000_000
"""Pillow refuses to open an image with more pixels than this."""


@dataclass(frozen=True)
class Source:
    """A file, folder, glob or hub dataset. An epoch sees its conversations `weight` times."""

    path: str
    weight: float = 1.0
    split: str = "train"
    subset: str | None = None
    fields: Names = field(default_factory=dict, hash=False)


@dataclass(frozen=True)
class ImageRules:
    """The limits on a record's images: their size, and where they may be besides the record and its file's folder."""

    folders: tuple[Path, ...] = ()
    hosts: tuple[str, ...] = ()
    max_bytes: int = 20_000_000
    max_pixels: int = 50_000_000
    max_record_pixels: int = 100_000_000


@dataclass
class DataConfig(Section):
    """The `data` keys."""

    train: Any = None
    eval: Any = None
    held_out: float = 0.0
    split: str = "train"
    eval_split: str = "test"
    subset: str | None = None
    fields: dict[str, Any] = field(default_factory=dict)
    model: Any = None
    max_length: int = 4096
    max_record_chars: int = 4_000_000
    on_bad_record: str = "stop"
    chat_template: str | None = None
    template_args: dict[str, Any] = field(default_factory=dict)
    image_folders: Any = None
    image_hosts: Any = None
    max_image_bytes: int = ImageRules.max_bytes
    max_image_pixels: int = ImageRules.max_pixels
    max_record_pixels: int = ImageRules.max_record_pixels
    processor_args: dict[str, Any] = field(default_factory=dict)
    workers: int | None = None
    cache_dir: str | None = None

    def __post_init__(self) -> None:
        require_at_least(2, "data", self, "max_length")
        require(0 <= self.held_out <= 0.5, f"data.held_out={self.held_out} must be a fraction from 0 to 0.5.")
        require_positive("data", self, "max_record_chars", "workers")
        require_positive("data", self, "max_image_bytes", "max_image_pixels", "max_record_pixels")
        require_at_most(_MOST_PIXELS, "data", self, "max_image_pixels")
        for key in ("image_folders", "image_hosts"):
            names = _listed(getattr(self, key))
            require(all(name and isinstance(name, str) for name in names), f"data.{key} must be a name or a list.")
        for host in _listed(self.image_hosts):
            require("/" not in host, f"data.image_hosts has {host}. Give only the host, as in images.example.com.")
        require_at_most(1024, "data", self, "workers")
        require_choice("data.on_bad_record", self.on_bad_record, ["stop", "skip"])
        _checked_names("data.fields", self.fields)
        self.models()
        self.train_sources()
        self.eval_sources()

    @property
    def image_rules(self) -> ImageRules:
        folders = tuple(Path(folder).expanduser().absolute() for folder in _listed(self.image_folders))
        hosts = tuple(host.lower() for host in _listed(self.image_hosts))
        return ImageRules(folders, hosts, self.max_image_bytes, self.max_image_pixels, self.max_record_pixels)

    def models(self) -> list[str]:
        """Returns the names that the target has in the logs, from `data.model`. The list may be empty."""
        names = _listed(self.model)
        require(all(type(name) in (str, int, float) for name in names), "data.model must be a name or a list of names.")
        return sorted(map(str, names))

    def train_sources(self) -> list[Source]:
        return self.sources("data.train", self.train, self.split)

    def eval_sources(self) -> list[Source]:
        return self.sources("data.eval", self.eval, self.eval_split)

    def sources(self, key: str, value: Any, split: str) -> list[Source]:
        """Parses a config value as sources. It may be a path, a mapping of `Source` fields, or a list of either."""
        known = list(Source.__annotations__)
        sources = []
        for entry in _listed(value):
            given = entry if isinstance(entry, dict) else {"path": entry}
            path, weight = given.get("path", ""), given.get("weight", 1)
            require(set(given) <= set(known), f"{key}: {entry} may have only the keys {', '.join(known)}.")
            require(path and isinstance(path, str), f"{key}: {entry!r} needs a path to a file, glob or hub dataset.")
            require(
                isinstance(weight, int | float) and 0 < weight < 1e6, f"{key}: weight {weight} must be in (0, 10^6)."
            )
            names = _checked_names(f"{key}: fields", given.get("fields", self.fields))
            chosen, subset = given.get("split", split), given.get("subset", self.subset)
            sources.append(Source(path, weight, str(chosen), None if subset is None else str(subset), names))
        return sources


def _listed(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def _checked_names(key: str, names: Any) -> Names:
    require(isinstance(names, dict), f"{key} must map our names to the file's, as in {{prompt:query}}.")
    known = sorted({*IN_RECORD, *IN_MESSAGE, *ROLES})
    for ours, theirs in names.items():
        fix = f"Ours comes first: {theirs}={ours}." if theirs in known else f"Choose from {', '.join(known)}."
        require(ours in known, f"{key}.{ours} is not one of our names. {fix}")
        require(isinstance(theirs, str | int | None), f"{key}.{ours} must be the name of one field, or null.")
    return {ours: None if theirs is None else str(theirs) for ours, theirs in names.items()}
