"""A run's folder: the names of its files, and the rule that we replace only what we wrote, unchanged since."""

import logging
import shlex
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

from megatron_ext.config import Config
from megatron_ext.errors import UserError, require
from megatron_ext.files import file_digest, staging

logger = logging.getLogger(__name__)

CONFIG, VERSIONS, DATE = "config.yaml", "versions.json", "date.json"
METRICS, REPORT, DATA_SAMPLE = "metrics.jsonl", "report.html", "data_sample.txt"
EVALUATION, SPEEDUP = "eval.json", "speedup.json"
TRAINED_PROMPTS = "trained_prompts.safetensors"
CARD, DRAFT_CONFIG, WEIGHTS = "draft/README.md", "draft/config.json", "draft/model.safetensors"
_EXPORT_OUTPUTS = (CARD, DRAFT_CONFIG, WEIGHTS, TRAINED_PROMPTS, EVALUATION, SPEEDUP, REPORT)

_RECEIPTS = ".written-v1"
"""This folder holds a receipt for each file that we wrote: an empty file named NAME.SHA256."""
_SIGNS = {EVALUATION: b'"by_context"', SPEEDUP: b'"same_text"', REPORT: b"megatron-eagle", DATA_SAMPLE: b"\n\n--- "}
"""These bytes identify our files in a folder that has neither receipts nor checkpoints."""


class RunFolder:
    """The folder `output_dir`.

    A command claims its outputs before it starts work, and writes them through `writing`.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.draft = path / "draft"
        self.checkpoints = path / "checkpoints"
        self.cache = path / "cache"
        self.earlier = path / "earlier"
        self.current = path / "current"
        """The link to the draft to serve, if this folder is the home of a refresh."""
        self.traces = path / "traces"
        self.engine_logs = path / "engines"
        self.lock = path / ".lock"

    def __truediv__(self, name: str) -> Path:
        return self.path / name

    @property
    def own_draft(self) -> Path:
        return self.current if self.current.is_symlink() else self.draft

    def claim(self, names: Iterable[str], inputs: Iterable[tuple[str, Path]] = ()) -> None:
        """Refuses if one of these outputs is somebody else's file, or is among the (key, path) `inputs`."""
        keys = {path.resolve(): key for key, path in inputs}
        key = keys.get(self.path.resolve())
        require(not key, f"output_dir={self.path} is the folder that {key} reads. Choose another output_dir.")
        for name in names:
            path = self / name
            key = keys.get(path.resolve())
            require(not key, f"{path} is read as {key}, and would be replaced. Name a copy, or another output_dir.")
            require(not path.is_dir(), f"{path} is a folder, and this command writes a file there. Move it.")
            if not path.exists():
                continue
            advice = "and this command would replace it. Move it away, or choose another output_dir."
            if not self._receipts(name):
                require(self._predates_receipts(name), f"{path} was not written by this run, {advice}")
            elif name != METRICS:  # It grows after it is written.
                require(self.wrote(name), f"{path} has been changed since it was written, {advice}")

    def claim_export(self, more: Iterable[str] = (), inputs: Iterable[tuple[str, Path]] = ()) -> None:
        """Claims the files that an export writes, and those in `more`."""
        self.claim([*_EXPORT_OUTPUTS, *more], inputs)
        require(self.draft.is_dir() or not self.draft.exists(), f"{self.draft} is a file. Move it away.")
        for other in set(self.draft.glob("*.safetensors")) - {self / WEIGHTS}:
            raise UserError(f"An engine would load {other} with the exported weights. Move it away.")

    def wrote(self, name: str) -> bool:
        """Returns True if the file is there, and as we wrote it."""
        return (self / name).is_file() and self._receipt(name, self / name).exists()

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """Yields a path to write the file at.

        If another file has taken its place since the claim, that moves to `earlier`.
        """
        (self / name).parent.resolve().mkdir(parents=True, exist_ok=True)  # A link may lead to no folder yet.
        with staging(self / name) as staged:
            yield staged
            receipt = self._receipt(name, staged)
            if (self / name).exists():
                present = self._receipt(name, self / name)
                if present != receipt and not present.exists():
                    self.set_aside(name, "was changed after we wrote it")
            receipt.parent.mkdir(exist_ok=True)
            receipt.touch()
        for outdated in set(self._receipts(name)) - {receipt}:
            outdated.unlink(missing_ok=True)

    def write(self, name: str, text: str, private: bool = False) -> None:
        with self.writing(name) as staged:
            staged.touch(0o600 if private else 0o666)
            staged.write_text(text, encoding="utf-8", errors="surrogateescape")

    def withdraw(self, name: str) -> None:
        """Takes away a file that is about to be out of date."""
        if self.wrote(name):
            (self / name).resolve().unlink()
        elif (self / name).exists():
            self.set_aside(name, "was changed after we wrote it")

    def set_aside(self, name: str, reason: str) -> None:
        """Moves a file to `earlier`, under a name made from its content, so that no file there replaces another."""
        path = self / name
        aside = self.earlier / f"{path.stem}-{file_digest(path)[:16]}{path.suffix}"
        with staging(aside) as staged:
            shutil.copy2(path, staged)  # A link may lead to another disk.
        path.resolve().unlink()
        logger.info("%s %s, so it is now %s.", path, reason, aside)

    def way_on_from_draft(self) -> str:
        run, draft = shlex.quote(f"output_dir={self.path}"), shlex.quote(f"draft.path={self.draft}")
        export = f"`megatron-eagle export {run}`"
        return f"To go on from its draft, run {export}, and train with {draft} and a new output_dir."

    def _predates_receipts(self, name: str) -> bool:
        """Returns True if an earlier release may have written the file. It can't be checked, so `writing` keeps it."""
        looks_ours = name in _SIGNS and _SIGNS[name] in (self / name).read_bytes()
        return looks_ours or any(self.checkpoints.glob("step-*"))

    def _receipt(self, name: str, content: Path) -> Path:
        return self / _RECEIPTS / f"{quote(name, safe='')}.{file_digest(content)}"

    def _receipts(self, name: str) -> list[Path]:
        return list((self / _RECEIPTS).glob(f"{quote(name, safe='')}.*"))


def require_no_run_in_former_default(config: Config) -> None:
    """Every method's runs once went to EAGLE-3's folder. A run that is stored there must not silently start again."""
    former, method = Path(Config.output_dir), config.draft.method
    if config.is_open("output_dir") and config.folder != former:
        manifests = RunFolder(former).checkpoints.glob("step-*/manifest.json")
        require(
            not any(f'"method": "{method}"'.encode() in path.read_bytes() for path in manifests),
            f"{former} holds a {method} run, and the default folder is now {config.folder}. Set output_dir={former} "
            f"to use that run, or output_dir={config.folder} for a new one.",
        )
