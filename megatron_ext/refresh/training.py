"""The run of `train` that makes an attempt's candidate."""

from collections.abc import Mapping
from copy import deepcopy
from pathlib import Path

from megatron_ext.config import Config
from megatron_ext.files import digest
from megatron_ext.refresh.home import Home
from megatron_ext.refresh.ledger import Attempt
from megatron_ext.refresh.samples import LONGEST_RECORD, Sample
from megatron_ext.run.drafts import published_spec
from megatron_ext.run.session import Session


def scratch_folders(config: Config, home: Home, attempt: int) -> dict[str, Path]:
    """In the user's folders for tokens and features, one of the attempt's own, which can go when it ends."""
    name = f"refresh-{digest(str(home.path.resolve()))}-{attempt}"
    places = {key: config.get(key) for key in ("data.cache_dir", "features.dir")}
    return {key: Path(place).expanduser().absolute() / name for key, place in places.items() if place}


def training_session(session: Session, home: Home, attempt: Attempt) -> Session:
    """It shares the refresh's ranks and its time limit."""
    config = _on_samples(session.config, home, attempt)
    if attempt.served:
        config.draft.path = str(home.version(attempt.served).draft.absolute())
        spec = published_spec(session, config.draft.path)
        if config.is_open("draft.vocab_size") and spec.vocab_size < spec.target_vocab_size:
            config.draft.vocab_size = spec.vocab_size  # So that it is chosen again.
    inner = Session(config, session.world, session.stack, session.started)
    inner.files, inner.target_digest = session.files, session.target_digest
    return inner


def point_at_samples(config: Config, text: Path, counts: Mapping[str, int]) -> None:
    """Makes the samples in the folder `text`, which have these `counts`, the run's data."""
    # An epoch has no more old answers than new calls, so that a quiet week isn't drowned.
    new, text = counts["new_answers"] + counts["new_prompts"], text.absolute()
    replayed = min(new / counts["old_answers"], 1) if new and counts["old_answers"] else 1
    weights = {Sample("new", "answers"): 1, Sample("old", "answers"): replayed}
    prompts = [Sample("new", "prompts"), Sample("old", "prompts")]
    config.data.train = [
        {"path": str(sample.path(text)), "weight": weight, "fields": {}}
        for sample, weight in weights.items()
        if counts[str(sample)]
    ]
    config.generate.prompts = [{"path": str(one.path(text)), "fields": {}} for one in prompts if counts[str(one)]]


def _on_samples(users: Config, home: Home, attempt: Attempt) -> Config:
    config = deepcopy(users)
    scratch = {key: str(path) for key, path in scratch_folders(users, home, attempt.number).items()}
    config.output_dir = str(home.run_of(attempt.number))
    config.data.cache_dir, config.features.dir = scratch.get("data.cache_dir"), scratch.get("features.dir")
    point_at_samples(config, home.text_of(attempt.number), attempt.counts)
    config.eval.sample = False  # A version is never changed, so it must hold no text to purge.
    config.data.model, config.data.max_record_chars = None, LONGEST_RECORD

    # The gate's conversations are not in these files. Early stopping gets others, or it would flatter the candidate.
    stops_early = config.train.patience and not config.data.eval
    config.data.held_out = min(1.5 * config.data.held_out, 0.5) if stops_early else 0.0
    return config
