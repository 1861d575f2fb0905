"""Finds the facts that the data's settings follow from: a resumed run's values, and the lengths of the rows."""

import functools
import logging
from typing import Any

import yaml

from megatron_ext.data.corpus.files import Manifest
from megatron_ext.data.corpus.lengths import RowSize, length_that_holds
from megatron_ext.data.reading.messages import Conversation
from megatron_ext.errors import one_line
from megatron_ext.files import DamagedFile
from megatron_ext.parallel.world import Poll
from megatron_ext.run.folder import CONFIG, RunFolder
from megatron_ext.run.record import RunRecord
from megatron_ext.run.session import Session
from megatron_ext.settings.data import LONGEST_LIMIT, SHORTEST_LIMIT, can_hold_out, with_held_out, with_max_length
from megatron_ext.settings.stored import STORED_KEYS, with_stored_values

logger = logging.getLogger(__name__)


def resolve_data(session: Session) -> Session:
    """Returns a session with `data.max_length` and `data.held_out` resolved, or all the values of a resumed run."""
    config, resumed_run = session.config, session.resumed_run
    if resumed_run and resumed_run.method == config.draft.method:
        stored = session.world.by_leader(lambda _: _stored_settings(resumed_run, session.folder))
        return session.with_config(with_stored_values(config, stored, resumed_run.spec))
    config = with_held_out(config)
    if "data.max_length" in config.pending():
        config = with_max_length(config, _usual_length(session))
    return session.with_config(config)


def is_too_small_to_split(session: Session, manifest: Manifest) -> bool:
    """Returns True if the corpus can't spare its held-out conversations, and must be tokenised again. Warns if so."""
    kept = manifest.records - sum(manifest.dropped.values())
    if not session.config.data.held_out or session.resumed_run or can_hold_out(session.config, manifest.held_out, kept):
        return False
    why = f"The corpus is too small to hold conversations out: {manifest.held_out} of {kept:,} would be"
    logger.warning("%s. So all are trained on, and the draft is not evaluated. Set data.eval to other prompts.", why)
    return True


def _stored_settings(record: RunRecord, folder: RunFolder) -> dict[str, Any]:
    """Returns the checkpoint's settings. Those that a checkpoint doesn't record come from `config.yaml`."""
    stored = in_config_yaml(folder, STORED_KEYS) | record.settings | {"data.held_out": record.data.held_out}
    return stored | ({"data.max_length": record.data.max_length} if record.data.max_length else {})


def in_config_yaml(folder: RunFolder, keys: list[str]) -> dict[str, Any]:
    """Returns the values that the run's `config.yaml` has for these keys, if it has that file."""
    path, missing = folder / CONFIG, object()
    if not path.exists():
        return {}
    try:
        stored = yaml.safe_load(path.read_bytes())
        found = {
            key: functools.reduce(lambda part, name: part.get(name, missing), key.split("."), stored) for key in keys
        }
    except (yaml.YAMLError, AttributeError) as error:
        raise DamagedFile(f"{path} is damaged ({one_line(error)}). Restore or delete it.") from error
    return {key: value for key, value in found.items() if value is not missing}


def _usual_length(session: Session) -> int:
    """Returns the length of row that holds 99% of the tokens. With a short context, the data needn't be read."""
    config, chat = session.config, session.chat
    if chat.context_length <= SHORTEST_LIMIT:
        return SHORTEST_LIMIT

    def once_answered(conversation: Conversation) -> list[RowSize]:
        prompt, answer = len(chat.prompt(conversation, last=True)), config.generate.max_new_tokens
        return [RowSize(prompt + answer, answer)] if prompt < min(LONGEST_LIMIT, chat.context_length) else []

    def as_it_is(conversation: Conversation) -> list[RowSize]:
        rows = chat.encode(conversation, LONGEST_LIMIT).examples
        return [RowSize(len(row.tokens), int(row.mask.sum())) for row in rows]

    def usual_length(poll: Poll) -> int:
        kinds = [(config.prompt_sources(), once_answered), (config.answered_sources(), as_it_is)]
        return max(length_that_holds(0.99, sources, config.data, measure, poll) for sources, measure in kinds)

    return session.world.by_leader(usual_length)
