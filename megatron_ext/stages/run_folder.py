"""What ties a run's folder to its data, target and draft, and what the folder records about it."""

import functools
import logging
import platform
import shlex
from dataclasses import asdict
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import yaml

from megatron_ext.data.corpus import Corpus
from megatron_ext.drafting.protocols import Drafter
from megatron_ext.drafting.served import ServedTarget
from megatron_ext.drafting.spec import Spec
from megatron_ext.errors import require
from megatron_ext.files import differences, digest, write_json, write_text
from megatron_ext.methods import method_of_checkpoint
from megatron_ext.stages.session import Session
from megatron_ext.training.checkpoint import Checkpoint

logger = logging.getLogger(__name__)

DATA_KEY = "the data (data.train, tokenised)"


def describe_run(session: Session, corpus: Corpus, draft: Drafter, total_steps: int) -> dict[str, Any]:
    """Goes into each checkpoint. `identity` must be the same on a resume, and a change in `course` is logged."""
    config, sources = session.config, session.config.training_sources()
    dtype = config.precision.dtype_name(session.world.device.type)
    objective = ("depth", "depth_decay", "chain_top_k", "loss", "loss_vocab_size", "anchor_fraction")
    return {
        "identity": {
            DATA_KEY: f"{len(corpus)} conversations of {corpus.manifest.tokens} tokens ({corpus.manifest.fingerprint})",
            "the weights in data.train": [float(source.weight) for source in sources],
            "the target (target.name, by its files)": session.target_fingerprint,
            **_draft_identity(config.draft.method, draft.spec),
            "the draft's vocabulary": digest(draft.vocabulary.tolist()),
            "draft.freeze_head": config.draft.freeze_head,
            "train.seed": config.train.seed,
            "train.global_batch_size": config.train.global_batch_size,
            "optimizer": config.optimizer.name,
        },
        "course": {
            "the number of steps": total_steps,
            "the precision": dtype,
            **{f"draft.{key}": getattr(config.draft, key) for key in objective},
            "draft.block.anchors": config.draft.block.anchors,
            **{f"optimizer.{key}": value for key, value in asdict(config.optimizer).items()},
        },
        "about": {
            "target": session.files.name,
            "data": [Path(source.path).name if Path(source.path).exists() else source.path for source in sources],
            "conversations": len(corpus),
        },
        "served": asdict(ServedTarget.of(session.files)),
        "method": config.draft.method,
        "spec": asdict(draft.spec),
        "dtype": dtype,
    }


def _draft_identity(method: str, spec: Spec) -> dict[str, Any]:
    return {"draft.method": method, **{f"draft.{key}": value for key, value in asdict(spec).items()}}


def require_same_run(checkpoint: Checkpoint, run: dict[str, Any]) -> None:
    """A spec's field that is newer than the checkpoint had its default then. Other new entries can't be compared."""
    manifest, method = checkpoint.manifest, method_of_checkpoint(checkpoint.manifest)
    identity = manifest["identity"] | _draft_identity(method.name, method.stored_spec(manifest["spec"]))
    changed = _changes(identity, run["identity"])
    retokenised = (
        "If the data and its settings are as they were, an earlier release tokenised it otherwise, and the run can't "
        "resume because its stored tokens are gone. "
    )
    require(
        not changed,
        f"{checkpoint.folder} is from another run: {changed}. Restore those, or choose a new output_dir. "
        f"{retokenised if DATA_KEY in changed else ''}{way_on_from_draft(checkpoint.folder.parents[1])}",
    )
    if changed := _changes(manifest["course"], run["course"]):
        logger.warning("The run goes on with other settings: %s.", changed)


def _changes(stored: dict[str, Any], now: dict[str, Any]) -> str:
    return differences(stored, {key: now.get(key) for key in stored})


def way_on_from_draft(folder: Path) -> str:
    run, draft = shlex.quote(f"output_dir={folder}"), shlex.quote(f"draft.path={folder / 'draft'}")
    return f"To go on from its draft, run `megatron-eagle export {run}`, and train with {draft} and a new output_dir."


def record_settings(session: Session) -> None:
    folder = session.config.folder
    write_text(folder / "config.yaml", yaml.safe_dump(asdict(session.config), sort_keys=False, allow_unicode=True))
    write_json(folder / "versions.json", {"python": platform.python_version(), **_package_versions()})


@functools.cache
def _package_versions() -> dict[str, str]:
    found = (package.metadata for package in distributions())
    return dict(sorted((str(metadata["Name"]), metadata["Version"]) for metadata in found))
