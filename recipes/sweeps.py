"""Where the runs of a sweep keep their files, and which of them share a generated corpus."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from megatron_ext.recipes.overrides import key_of

from megatron_ext.config import Config
from megatron_ext.files import digest

# Any other key may change what the target writes.
_TRAINING_ONLY = re.compile(
    r"(draft|features|train|optimizer|parallel|precision|checkpoint|eval|log|slurm)(\..*)?"
    r"|data\.(eval|eval_split|max_length|workers)"
)


@dataclass(frozen=True)
class SharedCorpus:
    """Conversations that one job generates for several runs."""

    folder: Path
    """That job's `output_dir`."""
    file: Path
    seeds: list[str]
    """The run's swept seed if it doesn't shape the answers. That job goes without it, so that any run can queue it."""


def folder_name(swept: list[str]) -> str:
    name = "_".join(swept)
    plain = re.sub(r"[^\w=.+-]", "-", name, flags=re.ASCII)[:100]
    return plain if plain == name else f"{plain}-{digest(name)[:6]}"


def shared_corpus(config: Config, recipes: list[str], swept: list[str]) -> SharedCorpus | None:
    """None if the run has the user's answers, or has begun a corpus of its own, or no other run could use it."""
    if config.answered_sources() or not {"train", "train_eagle3", "cache_features"} & set(recipes):
        return None
    samples = config.generate.temperature != 0 or not config.given_sources()
    seeds = [override for override in swept if key_of(override) == "train.seed"]
    shaping = [override for override in swept if not _TRAINING_ONLY.fullmatch(key_of(override))]
    shaping += seeds if samples else []
    own = replace(config, output_dir=str(config.folder / folder_name(swept))).generated_file
    begun = not config.generate.output and any(own.parent.glob(f"{own.name}*"))  # The file, or its journal.
    if begun or len(shaping) == len(swept):
        return None
    folder = config.folder / folder_name(["generated", *shaping])
    file = replace(config, output_dir=str(folder)).generated_file
    return SharedCorpus(folder, file, [] if samples or config.generate.output else seeds)
