"""The home folder of `refresh`: its numbered draft versions, the link to the one to serve, and its samples of logs."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

from megatron_ext.errors import require
from megatron_ext.files import clear_leftovers, flush, read_json, remove, require_version, staging, write_json
from megatron_ext.refresh.ledger import FORMAT_VERSION as LEDGER_VERSION
from megatron_ext.refresh.ledger import Attempt, Ledger, Outcome
from megatron_ext.refresh.page import write_page
from megatron_ext.run.folder import DATE, EVALUATION, SPEEDUP, RunFolder
from megatron_ext.serving.plugin.megatron_eagle_live.settings import Settings

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
"""The format version of `lineage.json`."""
LINEAGE = "lineage.json"
_OTHER_RECIPES_OUTPUTS = ("slurm", "engines", "cache", "earlier", "others", "served", EVALUATION, SPEEDUP, DATE)


class Home:
    """The `output_dir` of `refresh`. Only the holder of its lock may change it."""

    def __init__(self, path: Path) -> None:
        self.path, self.lock, self.current = path, RunFolder(path).lock, RunFolder(path).current
        self.versions, self.text = path / "versions", path / "text"
        self.ledger, self.page = path / "refresh.json", path / "refresh.html"
        self.sides = path / "sides.safetensors"
        self.logs, self.logs_read = Settings(path).logs, Settings(path).logs_read
        self.withdrawn = path / "withdrawn"
        """This link replaces `current` while the latest version is for an earlier target."""
        self._ours = [self.current, self.withdrawn, self.versions, self.text, self.ledger, self.page, self.sides]
        self.no_logs = [*self._ours, self.lock, self.logs_read, *(path / name for name in _OTHER_RECIPES_OUTPUTS)]
        """The paths that are never read as logs. The home may be inside the logs' folder, or the other way round."""

    def version(self, number: int) -> RunFolder:
        return RunFolder(self.versions / f"{number:04d}")

    def text_of(self, attempt: int) -> Path:
        return self.text / f"{attempt:04d}"

    def run_of(self, attempt: int) -> Path:
        return self.text_of(attempt) / "run"

    @property
    def served(self) -> int | None:
        """The version that a refresh starts from and has to beat. `current` points to it, unless it is withdrawn."""
        link = next((link for link in (self.current, self.withdrawn) if link.is_symlink() or link.exists()), None)
        if link is None:
            return None
        number = next((n for n in self._numbers() if self.version(n).draft.resolve() == link.resolve()), None)
        require(number, f"{link} is not a link to a draft in {self.versions}. Remove it, and it is made again.")
        return number

    def open(self) -> tuple[Ledger, Outcome | None]:
        """Reads the ledger, and repairs what a kill left.

        If an attempt was decided but not yet carried out, this finishes it and also returns its outcome.
        """
        if not self.ledger.exists():
            for path in [*self._ours, RunFolder(self.path).checkpoints]:
                require(not path.exists(), f"{path} was not written by a refresh. Choose another output_dir.")
            Ledger().write(self.ledger)
        ledger = Ledger.read(self.ledger)
        if ledger.version < LEDGER_VERSION:  # The old format's causes may quote users' text.
            self._record(ledger)
        for folder in (self.versions, self.text):
            clear_leftovers(folder)
        for number in self._numbers():
            if number > ledger.versions:  # This version was never served.
                remove(self.version(number).path)
        if ledger.attempt and ledger.attempt.state == "decided":
            return ledger, self._carry_out(ledger, ledger.attempt)
        if self.served is None and ledger.history and (number := ledger.history[-1]["served"]) in self._numbers():
            logger.info("%s was missing, and leads to version %d again.", self.current, number)
            self._serve(number)
        if ledger.attempt and ledger.attempt.state == "closed":
            self._withdraw_if_stale(ledger)
        return ledger, None

    @contextmanager
    def new_version(self, ledger: Ledger, outcome: Outcome) -> Iterator[RunFolder]:
        """Yields the folder of a new version to fill.

        The version counts only once `decide` is called with the same outcome.
        """
        with staging(self.version(ledger.versions + 1).path) as staged:
            staged.mkdir()
            yield RunFolder(staged)
            write_json(staged / LINEAGE, {"version": FORMAT_VERSION, **outcome})
            for path in filter(Path.is_file, staged.rglob("*")):
                path.chmod(path.stat().st_mode & 0o555)

    def adopt(self, ledger: Ledger, outcome: Outcome) -> None:
        """Serves the new version that holds the user's own draft."""
        ledger.versions += 1
        ledger.history.append(outcome)
        ledger.write(self.ledger)
        self._serve(ledger.versions)

    def begin(self, ledger: Ledger, attempt: Attempt) -> None:
        """Records a new attempt. Its samples are complete by now, so those of the previous attempt are removed."""
        last, ledger.attempt = ledger.attempt, attempt
        if last and last.state == "training":
            cause = "it was stopped or killed, and the next one started again"
            ledger.history.append(new_outcome("failed", last.served, self.served, cause) | {"calls": last.counts})
        for folder in last.scratch if last else []:
            remove(Path(folder))
        self._record(ledger)
        self._clear_earlier_text(attempt)

    def note_read(self, sizes: Mapping[Path, int]) -> None:
        """Tells the servers how many bytes of each log have been read, so that their cap can count what is lost."""
        ours = {path.name: size for path, size in sizes.items() if path.parent.resolve() == self.logs.resolve()}
        if ours:
            write_json(self.logs_read, {"version": 1, "bytes": ours})

    def note_failure(self, cause: str) -> None:
        """Adds a failure to the history. Anyone may read the `cause`, so it must not contain the error's text."""
        ledger = Ledger.read(self.ledger)
        # It already has an entry, and the next call finishes it.
        if ledger.attempt and ledger.attempt.state == "decided":
            return
        served = ledger.history[-1]["served"] if ledger.history else None
        ledger.history.append(new_outcome("failed", served, served, cause))
        self._record(ledger)

    def warn_if_stale(self, ledger: Ledger) -> None:
        if ledger.is_for_an_earlier_target(self.served):
            logger.warning(
                "Version %d was made for an earlier target, and may accept next to nothing. Serve the target without "
                "a draft until a refresh promotes one for it. The next refresh still starts from that version.",
                self.served,
            )

    def decide(self, ledger: Ledger, outcome: Outcome, keep: int) -> Outcome:
        """Records an attempt's outcome, and carries it out.

        After a promotion, `keep` versions remain: `current` and its nearest ancestors.
        """
        attempt = ledger.attempt
        assert attempt is not None
        attempt.state, attempt.is_promoted = "decided", outcome["outcome"] == "promoted"
        ledger.versions += attempt.is_promoted
        ledger.history.append(outcome)
        ledger.write(self.ledger)
        self._carry_out(ledger, attempt)
        kept = self._ancestry(self.served)[:keep]
        for number in set(self._numbers()).difference(kept) if attempt.is_promoted else []:
            self._discard(number)
        return outcome

    def roll_back(self, ledger: Ledger) -> Outcome:
        """Points `current` at the previous version.

        The ledger is written last, so if the link is already one version behind it, this finishes a rollback that was
        killed.
        """
        require(self.served, f"{self.current} leads to no version yet, so there is none to go back to.")
        recorded = self._ancestry(ledger.history[-1]["served"])
        is_interrupted = recorded[1:2] == [self.served]
        served, *earlier = recorded if is_interrupted else self._ancestry(self.served)
        require(
            earlier,
            f"{self.versions} has no version before {served}. refresh.keep sets how many are kept from now on.",
        )
        require(
            not ledger.is_for_an_earlier_target(earlier[0]),
            f"Version {earlier[0]} was made for an earlier target, so {self.current} stays at version {served}. If you "
            f"have gone back to that target too, serve {self.version(earlier[0]).draft}, and give it as the "
            "draft.path of a new home.",
        )
        self._serve(earlier[0])
        outcome = new_outcome("rolled back", before=served, after=earlier[0])
        ledger.history.append(outcome)
        self._record(ledger)
        return outcome

    def _record(self, ledger: Ledger) -> None:
        """Writes the page, and then the ledger."""
        if ledger.history:
            write_page(self.page, ledger.history)
        ledger.write(self.ledger)

    def _carry_out(self, ledger: Ledger, attempt: Attempt) -> Outcome:
        """Applies a decided attempt's outcome to the links and folders. Doing so again changes nothing."""
        if attempt.is_promoted:
            self._serve(ledger.versions)
        self._withdraw_if_stale(ledger)
        write_page(self.page, ledger.history)
        self._clear_work(attempt)
        self._clear_earlier_text(attempt)
        attempt.state = "closed"
        ledger.write(self.ledger)
        return ledger.history[-1]

    def _serve(self, number: int) -> None:
        """Points `current` at a version, with one atomic rename.

        The link is relative, so the home can be moved or mounted elsewhere.
        """
        link = self.path / ".current"
        link.unlink(missing_ok=True)
        link.symlink_to(self.version(number).draft.relative_to(self.path))
        link.replace(self.current)
        self.withdrawn.unlink(missing_ok=True)
        flush(self.path)

    def _withdraw_if_stale(self, ledger: Ledger) -> None:
        """Renames `current` to `withdrawn` if its draft is for an earlier target, and back if that target returns."""
        links = self.current, self.withdrawn
        wrong, right = links if ledger.is_for_an_earlier_target(self.served) else reversed(links)
        if self.current.is_symlink():  # A kill during a promotion leaves both links.
            self.withdrawn.unlink(missing_ok=True)
        if wrong.is_symlink():
            wrong.replace(right)
            flush(self.path)

    def _numbers(self) -> list[int]:
        return sorted(int(path.name) for path in self.versions.glob("[0-9]*") if path.name.isdecimal())

    def _ancestry(self, number: int | None) -> list[int]:
        """Returns that version and its ancestors, as far as they still exist."""
        if number is None or not (path := self.version(number) / LINEAGE).exists():
            return []
        lineage = read_json(path)
        require_version(lineage["version"], FORMAT_VERSION, path)
        return [number, *self._ancestry(lineage["served_before"])]

    def _discard(self, number: int) -> None:
        """Removes a version. It is renamed first, so that no half-deleted version is left under its name."""
        remove(self.version(number).path.rename(self.versions / f".{number}.old"))

    def _clear_work(self, attempt: Attempt) -> None:
        for folder in [self.run_of(attempt.number), *map(Path, attempt.scratch)]:
            remove(folder)

    def _clear_earlier_text(self, attempt: Attempt) -> None:
        for folder in set(self.text.glob("[0-9]*")) - {self.text_of(attempt.number)}:
            remove(folder)


def new_outcome(what: str, before: int | None, after: int | None, cause: str | None = None) -> Outcome:
    now = datetime.now(UTC).strftime("%Y-%m-%d %H:%M")
    versions = {"served_before": before, "served": after}
    return {
        "outcome": what,
        "date": now,
        **versions,
        "cause": cause,
        **dict.fromkeys(["source", "target_digest", "calls", "new", "old"]),
    }
