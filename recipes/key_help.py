"""The config keys and groups that each recipe reads, as its `--help` lists them."""

import textwrap
from fnmatch import fnmatchcase
from itertools import groupby

from megatron_ext.recipes.overrides import CONF, settings

WIDTH = 100

_TARGET = "output_dir target.* engine.* parallel.device parallel.timeout_s draft.kernels train.deterministic"
_CORPUS = f"{_TARGET} data.* generate.* features.* draft.method draft.path draft.taps train.seed train.exit_margin_s"
_PROMPTS = f"{_TARGET} data.* draft.method draft.path precision.name"
_TRAINING = f"{_CORPUS} draft.* train.* optimizer.* parallel.* precision.* checkpoint.every checkpoint.keep log.*"
_EVALUATION = "eval.seen eval.num_draft_tokens eval.max_new_tokens eval.max_prompts eval.batch_size"
_REPORT = f"{_EVALUATION} eval.sample eval.by_file eval.baseline eval.temperatures eval.longest_chain plan.*"
_TRAIN = f"{_TRAINING} {_REPORT} eval.every dry_run slurm.nodes slurm.gpus_per_node"

PATTERNS = {
    "train": _TRAIN,
    "train_eagle3": _TRAIN,
    "refresh": f"{_TRAINING} {_REPORT} eval.every refresh.* dry_run slurm.nodes slurm.gpus_per_node",
    "generate": _CORPUS,
    "cache_features": _CORPUS,
    "prepare_data": "output_dir target.name target.revision target.trust_remote_code data.* generate.prompts "
    "generate.output draft.method draft.path draft.vocab_size "
    "eval.seen eval.baseline eval.max_prompts eval.max_new_tokens",
    "evaluate": f"{_PROMPTS} {_REPORT} eval.draft train.seed features.server features.api_key_env features.timeout_s",
    "measure_speedup": f"{_PROMPTS} {_EVALUATION} eval.draft speedup.* generate.timeout_s",
    "export": "output_dir target.name target.revision target.trust_remote_code checkpoint.path export.* "
    "draft.method eval.num_draft_tokens",
    "preflight": "output_dir target.* draft.* optimizer.* parallel.* precision.* train.deterministic",
    "serve": "output_dir dry_run target.name target.revision target.trust_remote_code engine.python "
    "engine.tensor_parallel engine.args serve.* draft.path eval.num_draft_tokens",
    "monitor": "output_dir monitor.*",
    "rollback": "output_dir",
    "submit": "output_dir dry_run recipe slurm.*",
}
"""The keys that each recipe reads, as shell patterns."""


def keys_read_by(recipe: str) -> list[str]:
    patterns = PATTERNS[recipe].split()
    return [key for key, _ in settings() if any(fnmatchcase(key, pattern) for pattern in patterns)]


def describe_keys(recipe: str) -> str:
    """Returns the end of a recipe's `--help`: its keys by section, and the groups that set them."""
    keys = sorted(keys_read_by(recipe), key=lambda key: "." in key)
    sections = {section: [key.removeprefix(section) for key in group] for section, group in groupby(keys, _section)}
    lines = ["keys (docs/configuration.md explains them):"]
    lines += [_wrap(section or "(top level)", " ".join(names)) for section, names in sections.items()]
    folders = sorted({file.parent for file in CONF.glob("*/*.yaml")})
    groups = [
        f"{folder.name}={'|'.join(sorted(file.stem for file in folder.glob('*.yaml')))}"
        for folder in folders
        if folder.name == "experiment" or f"{folder.name}." in sections
    ]
    choices = textwrap.fill("  ".join(groups), WIDTH, initial_indent="  ", subsequent_indent="  ")
    return "\n".join([*lines, "groups, which set several keys at once:", choices])


def _section(key: str) -> str:
    """Returns "train." for "train.seed", and "" for a key at the top level."""
    return key[: key.find(".") + 1]


def _wrap(section: str, names: str) -> str:
    return textwrap.fill(names, WIDTH, initial_indent=f"  {section:<12}", subsequent_indent=" " * 14)
