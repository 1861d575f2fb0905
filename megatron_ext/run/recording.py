"""Records what a run is: in its checkpoints, in `config.yaml`, and for trackers."""

import functools
import platform
from dataclasses import asdict
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from megatron_ext.config import Config
from megatron_ext.data.corpus.stored import Corpus
from megatron_ext.drafting.protocols import Drafter
from megatron_ext.files import digest, json_text
from megatron_ext.names import public_name
from megatron_ext.run.corpus import generation_digest
from megatron_ext.run.drafts import draft_digest, draft_folder
from megatron_ext.run.folder import CONFIG, VERSIONS
from megatron_ext.run.record import FIXED_KEYS, DataRecord, Origin, RunRecord
from megatron_ext.run.session import Session
from megatron_ext.target.served import ServedTarget

_OBJECTIVE_KEYS = (
    "draft.depth_decay",
    "draft.chain_top_k",
    "draft.loss",
    "draft.loss_vocab_size",
    "draft.anchor_fraction",
    "draft.block.anchors",
    "precision.exp_avg_dtype",
    "precision.exp_avg_sq_dtype",
)
_SECTIONS_OF_CHOICES = ("draft", "optimizer", "parallel", "precision")
"""The text values in these sections come from fixed lists of choices, except for `draft.path`."""


def _shaping_settings(session: Session) -> dict[str, Any]:
    """Returns the settings that the weights depend on, besides the draft's spec and the run's length."""
    config = session.config
    keys = [*FIXED_KEYS, *_OBJECTIVE_KEYS, *(f"optimizer.{key}" for key in vars(config.optimizer))]
    return {
        **{key: config.get(key) for key in keys},
        "draft.depth": config.draft.guesses,
        "precision": config.precision.dtype_name(session.world.device.type),
        "target.dtype": session.files.dtype_name(session.world.device.type),
        "target.fp8": config.target.fp8,
        "engine.args": session.backend.reader.flags,
    }


def checked_origin(session: Session) -> Origin:
    """Returns the run's origin.

    Refuses a folder that holds another run, as far as that can be told without a corpus.
    """
    origin = _origin(session)
    if session.resumed_run:
        session.resumed_run.require_same_start(_shaping_settings(session), origin, session.folder)
    return origin


def _origin(session: Session) -> Origin:
    name, by_leader = session.config.draft.path, session.world.by_leader
    generation = by_leader(lambda _: generation_digest(session))
    if name is None:
        return Origin(None, None, generation)
    folder = draft_folder(session, name)
    is_local = Path(name).expanduser().is_dir()
    return Origin(str(folder.absolute()) if is_local else name, by_leader(lambda _: draft_digest(folder)), generation)


def describe_run(session: Session, origin: Origin, corpus: Corpus, draft: Drafter, total_steps: int) -> RunRecord:
    config, sources = session.config, session.config.training_sources()
    data = DataRecord(
        names=[public_name(source.path) for source in sources],
        weights=[float(source.weight) for source in sources],
        conversations=len(corpus.trained),
        max_length=config.data.max_length,
        held_out=config.data.held_out,
        tokens=corpus.manifest.tokens,
        digest=str(corpus.manifest.fingerprint),
    )
    return RunRecord(
        method=config.draft.method,
        spec=asdict(draft.spec),
        dtype=config.precision.dtype_name(session.world.device.type),
        vocabulary_digest=digest(draft.vocabulary.tolist()),
        served=ServedTarget.of(session.files, config.data.processor_args),
        target_digest=session.target_digest,
        data=data,
        settings=_shaping_settings(session) | {"train.max_steps": total_steps},
        origin=origin,
    )


def write_settings(session: Session, record: RunRecord) -> None:
    """Writes `config.yaml` and `versions.json`.

    The first starts with the settings that a resume changed, and is private if it may hold a secret.
    """
    config, folder = session.config, session.folder
    history = [
        f"# Up to step {change.last_step}, {key} was {value!r}.\n"
        for change in record.changes
        for key, value in change.settings.items()
    ]
    text = "".join([*history, config.as_yaml()])
    free_text = [config.engine.args, config.slurm.setup, config.slurm.options, config.slurm.container_image]
    folder.write(CONFIG, text, private=any([*free_text, config.data.template_args]))
    folder.write(VERSIONS, json_text({"python": platform.python_version(), **_package_versions()}))


def tracked_settings(config: Config) -> dict[str, Any]:
    """Returns the settings that are sent to a tracker: numbers, flags and choices.

    The only text of the user's among them is the target's public name.
    """

    def is_public(key: str, value: Any) -> bool:
        if isinstance(value, str):
            return key != "draft.path" and key.partition(".")[0] in _SECTIONS_OF_CHOICES
        numbers = value if isinstance(value, list) else [value]
        return all(isinstance(number, int | float | None) for number in numbers)

    tracked = {
        name: {key: value for key, value in section.items() if is_public(f"{name}.{key}", value)}
        for name, section in config.as_dict().items()
        if isinstance(section, dict)
    }
    tracked["target"]["name"] = public_name(str(config.target.name))
    tracked["draft"]["block"] = asdict(config.draft.block)
    return tracked


@functools.cache
def _package_versions() -> dict[str, str]:
    found = (package.metadata for package in distributions())
    return dict(sorted((str(metadata["Name"]), metadata["Version"]) for metadata in found))
