"""Sets up the run of `train` that makes an attempt's candidate draft."""

from collections.abc import Mapping
from pathlib import Path

from megatron_ext.config import Config
from megatron_ext.files import digest
from megatron_ext.refresh.home import Home
from megatron_ext.refresh.ledger import Attempt
from megatron_ext.refresh.samples import LONGEST_RECORD, Sample
from megatron_ext.run.drafts import published_spec
from megatron_ext.run.session import Session
from megatron_ext.settings.overriding import overridden


def scratch_folders(config: Config, home: Home, attempt: int) -> dict[str, Path]:
    """Returns the attempt's own subfolders in the user's folders for tokens and features.

    They are removed when it ends.
    """
    name = f"refresh-{digest(str(home.path.resolve()))}-{attempt}"
    places = {key: config.get(key) for key in ("data.cache_dir", "features.dir")}
    return {key: Path(place).expanduser().absolute() / name for key, place in places.items() if place}


def training_session(session: Session, home: Home, attempt: Attempt) -> Session:
    """Returns the session that trains the attempt's candidate, starting from the served draft if there is one."""
    config = _attempt_config(session.config, home, attempt)
    if attempt.served:
        start = str(home.version(attempt.served).draft.absolute())
        config, spec = overridden(config, {"draft.path": start}), published_spec(session, start)
        if config.is_open("draft.vocab_size") and spec.vocab_size < spec.target_vocab_size:
            config = overridden(config, {"draft.vocab_size": spec.vocab_size})  # The tokens are then chosen again.
    return session.for_another_run(config)


def with_samples(config: Config, text: Path, counts: Mapping[str, int]) -> Config:
    """Returns a config whose data is the samples in the folder `text`, which have these `counts`."""
    # An epoch has no more old answers than new calls, so that old traffic doesn't outweigh a quiet week.
    new, text = counts["new_answers"] + counts["new_prompts"], text.absolute()
    replayed = min(new / counts["old_answers"], 1) if new and counts["old_answers"] else 1
    weights = {Sample("new", "answers"): 1, Sample("old", "answers"): replayed}
    prompts = [Sample("new", "prompts"), Sample("old", "prompts")]
    answered: list[dict[str, object]] = [
        {"path": str(sample.path(text)), "weight": weight, "fields": {}}
        for sample, weight in weights.items()
        if counts[str(sample)]
    ]
    unanswered = [{"path": str(one.path(text)), "fields": {}} for one in prompts if counts[str(one)]]
    return overridden(config, {"data.train": answered, "generate.prompts": unanswered})


def _attempt_config(config: Config, home: Home, attempt: Attempt) -> Config:
    # The gate's conversations are not in these files. Early stopping must use others, or it would bias the gate towards
    # the candidate.
    stops_early = config.train.patience and not config.data.eval
    values = {
        "output_dir": str(home.run_of(attempt.number)),
        "data.cache_dir": None,
        "features.dir": None,
        **{key: str(path) for key, path in scratch_folders(config, home, attempt.number).items()},
        "eval.sample": False,  # A version is never changed, so it must hold no text to purge.
        "data.model": None,
        "data.max_record_chars": LONGEST_RECORD,
        "data.held_out": min(1.5 * config.data.held_out, 0.5) if stops_early else 0.0,
    }
    return with_samples(overridden(config, values), home.text_of(attempt.number), attempt.counts)
