"""The record of its run that each checkpoint holds, and the checks on what a resume may change."""

from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, Self

from megatron_ext.errors import require
from megatron_ext.files import differences
from megatron_ext.methods import AnyMethod, method_named
from megatron_ext.run.folder import RunFolder
from megatron_ext.target.files import TargetFiles
from megatron_ext.target.served import ServedTarget
from megatron_ext.training.checkpoint import Checkpoint, Checkpoints, Damaged

FIXED_KEYS = (
    "draft.method",
    "draft.head_init",
    "draft.attention_init",
    "draft.freeze_head",
    "train.seed",
    "train.global_batch_size",
    "train.minutes",
    "optimizer.name",
)
"""A run keeps these to its end. It can change its other settings for the steps that are still to come."""
_TELL_TARGETS_APART = ("name", "revision", "architecture", "layers", "context_length")


@dataclass(frozen=True)
class DataRecord:
    """The corpus that a run trains on."""

    names: list[str]
    """The names of the sources, without their folders."""
    weights: list[float]
    conversations: int
    tokens: int
    digest: str
    """The corpus's fingerprint."""
    max_length: int | None = None
    """Version 1 of the checkpoint format lacks this field."""
    held_out: float = 0.0

    def __str__(self) -> str:
        return f"{self.conversations} conversations of {self.tokens} tokens ({self.digest})"


@dataclass(frozen=True)
class Origin:
    """The origin of a run's first weights and of its answers."""

    draft: str | None
    """`draft.path`, made absolute if it is a folder."""
    draft_digest: str | None
    generation_digest: str | None
    """A digest of the prompts and the generation settings, if the target wrote the data."""


@dataclass(frozen=True)
class Change:
    """Settings that a resume changed."""

    last_step: int
    settings: dict[str, Any]
    """The values that those settings had up to `last_step`."""


@dataclass(frozen=True)
class RunRecord:
    """All that shapes a run's weights. Its fields stand at the top of each checkpoint's manifest."""

    method: str
    spec: dict[str, Any]
    dtype: str
    """The dtype that the run computes in."""
    vocabulary_digest: str
    served: ServedTarget
    target_digest: str
    data: DataRecord
    settings: dict[str, Any]
    """The settings, by config key. `train.max_steps` is the run's length, whichever key set it."""
    origin: Origin | None
    """Version 1 of the checkpoint format lacks this field."""
    changes: list[Change] = field(default_factory=list)

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> Self:
        stored = checkpoint.manifest
        parts: dict[str, Any] = {
            "settings": {"target.fp8": False} | stored["settings"],  # A run without the key read exact states.
            "served": ServedTarget(**stored["served"]),
            "data": DataRecord(**stored["data"]),
            "origin": stored["origin"] and Origin(**stored["origin"]),
            "changes": [Change(**change) for change in stored["changes"]],
        }
        return cls(**{one.name: stored[one.name] for one in fields(cls)} | parts)

    @property
    def drafting_method(self) -> AnyMethod:
        return method_named(self.method)

    @property
    def draft_spec(self) -> Any:
        """The draft's spec. A field that is newer than the record gets its default."""
        return self.drafting_method.stored_spec(self.spec)

    def seems_of(self, method: str, files: TargetFiles) -> bool:
        """Returns True if the run is of that method and target, as far as that can be told without reading weights."""
        then, now = self.served, ServedTarget.of(files)
        known = [key for key in _TELL_TARGETS_APART if getattr(then, key) is not None]  # Version 1 has only the name.
        sizes = self.spec["hidden_size"], self.spec["target_vocab_size"]
        fits = sizes == (files.config.hidden_size, files.config.vocab_size)
        return self.method == method and fits and all(getattr(then, key) == getattr(now, key) for key in known)

    def require_same_start(self, settings: dict[str, Any], origin: Origin, folder: RunFolder) -> None:
        """Refuses another run in this one's folder, as far as that is known before there is a corpus."""
        began = {"train.minutes": None} | self.settings
        fixed = [key for key in FIXED_KEYS if key in began]
        _require_no(differences(*({key: side[key] for key in fixed} for side in (began, settings))), folder)
        if resumed_run := self.origin:
            # The draft may have moved, or have been trained further where it was. Its weights aren't read again.
            is_same_start = resumed_run.draft == origin.draft or resumed_run.draft_digest == origin.draft_digest
            _require_no(
                "" if is_same_start else f"draft.path was {resumed_run.draft} and is now {origin.draft}", folder
            )

    def continued_as(self, now: "RunRecord", step: int, is_over: bool, folder: RunFolder) -> "RunRecord":
        """Returns the record for the steps after `step`. If training `is_over`, a changed setting is refused."""
        retokenised = (
            " If the data and its settings are as they were, an earlier release tokenised it otherwise, and the run "
            "can't resume because its stored tokens are gone."
        )
        hint = retokenised if self.data.digest != now.data.digest else ""
        _require_no(differences(self._identity(), now._identity()), folder, hint)
        before = {key: value for key, value in self.settings.items() if now.settings.get(key, value) != value}
        changed = differences(before, {key: now.settings[key] for key in before})
        require(
            not (self.settings.get("train.minutes") and "train.max_steps" in before),
            f"The run in {folder.path} keeps the steps that it planned for train.minutes. Restore train.epochs and "
            f"train.max_steps, or choose a new output_dir. {folder.way_on_from_draft()}",
        )
        require(
            not (changed and is_over),
            f"The run in {folder.path} has trained its {step} steps, so this would have no effect: {changed}. Restore "
            f"that, raise train.epochs or train.max_steps, or choose a new output_dir. {folder.way_on_from_draft()}",
        )
        changes = [*self.changes, Change(step, before)] if before else self.changes
        return replace(now, origin=self.origin or now.origin, changes=changes)

    def _identity(self) -> dict[str, Any]:
        """Returns what a resume can't change, under labels that an error can quote."""
        return {
            "the data (data.train, tokenised)": str(self.data),
            "the weights in data.train": self.data.weights,
            "data.held_out": self.data.held_out,
            "the target (target.name, by its files)": self.target_digest,
            **{f"draft.{key}": value for key, value in asdict(self.draft_spec).items()},
            "the draft's vocabulary": self.vocabulary_digest,
        }


def newest_record(folder: RunFolder) -> RunRecord | None:
    for checkpoint in reversed(Checkpoints(folder.checkpoints).all()):
        with suppress(Damaged):  # Resuming reports a damaged checkpoint, and skips it.
            return RunRecord.of(checkpoint)
    return None


def _require_no(difference: str, folder: RunFolder, hint: str = "") -> None:
    require(
        not difference,
        f"{folder.checkpoints} is from another run: {difference}. Restore that, or choose a new output_dir.{hint} "
        f"{folder.way_on_from_draft()}",
    )
