"""Builds the sampling settings for prompts and answers, which are the same in this process and on a server."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from megatron_ext.data.chat.templating import ChatFormat
from megatron_ext.errors import UserError
from megatron_ext.files import read_json
from megatron_ext.generation.config import GenerateConfig
from megatron_ext.target.decoding import Sampling

_DEFAULTS_FILE = "generation_config.json"
FROM_THE_MODEL = ("top_k", "min_p", "repetition_penalty")
"""The keys that default to the model's generation_config.json when they are null, as they do on a server."""


@dataclass(frozen=True)
class Samplings:
    """The sampling settings for the model's answers, and for the prompts that it writes itself."""

    answers: Sampling
    prompts: Sampling


def samplings_for(config: GenerateConfig, model_folder: Path, stop_ids: set[int], chat: ChatFormat) -> Samplings:
    path, listed = model_folder / _DEFAULTS_FILE, _listed_in(model_folder)
    defaults = {key: listed.get(key) for key in FROM_THE_MODEL if getattr(config, key) is None}
    try:
        config = replace(config, **(defaults | {"top_k": 0} if defaults.get("top_k") == -1 else defaults))
    except (UserError, TypeError) as error:
        raise UserError(f"{path} gives {defaults}, which can't be sampled with. Set those generate keys.") from error
    given = {key: getattr(config, key) for key in FROM_THE_MODEL if getattr(config, key) is not None}
    return Samplings(
        answers=Sampling(config.max_new_tokens, stop_ids, config.temperature, config.top_p, **given),
        prompts=Sampling(config.max_prompt_tokens, stop_ids | chat.end_of_user_turn_ids(), temperature=1.0),
    )


def default_temperature(model_folder: Path) -> float:
    """Returns the temperature at which an engine serves a request that gives none."""
    listed = _listed_in(model_folder).get("temperature")
    return 1.0 if listed is None else float(listed)


def _listed_in(model_folder: Path) -> dict[str, Any]:
    path = model_folder / _DEFAULTS_FILE
    return read_json(path) if path.exists() else {}


def request_fields(sampling: Sampling) -> dict[str, Any]:
    """Returns a request's sampling fields.

    Every value is sent, since a server fills in its own for any that are missing.
    """
    return {
        "max_tokens": sampling.max_new_tokens,
        "stop_token_ids": sorted(sampling.stop_ids),
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": sampling.top_k or -1,
        "min_p": sampling.min_p,
        "repetition_penalty": sampling.repetition_penalty,
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
    }
