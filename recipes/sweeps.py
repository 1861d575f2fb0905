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
    """The `output_dir` of the job that generates them."""
    file: Path
    seeds: list[str]
    """The run's swept seed, if it doesn't affect the answers.

    The shared job omits it, so that any run can queue that job.
    """


def folder_name(swept: list[str]) -> str:
    name = "_".join(swept)
    plain = re.sub(r"[^\w=.+-]", "-", name, flags=re.ASCII)[:100]
    return plain if plain == name else f"{plain}-{digest(name)[:6]}"


def shared_corpus(config: Config, recipes: list[str], swept: list[str]) -> SharedCorpus | None:
    """Returns the corpus that this run shares with others.

    It is None if the run trains on the user's answers, has started its own corpus, or differs from every other run.
    """
    if config.answered_sources() or not {"train", "train_eagle3", "cache_features"} & set(recipes):
        return None
    samples = config.generate.temperature != 0 or not config.given_sources()
    seeds = [override for override in swept if key_of(override) == "train.seed"]
    shaping = [override for override in swept if not _TRAINING_ONLY.fullmatch(key_of(override))]
    shaping += seeds if samples else []
    own = replace(config, output_dir=str(config.folder / folder_name(swept))).generated_file
    has_own = not config.generate.output and any(own.parent.glob(f"{own.name}*"))  # The file, or its journal.
    if has_own or len(shaping) == len(swept):
        return None
    folder = config.folder / folder_name(["generated", *shaping])
    file = replace(config, output_dir=str(folder)).generated_file
    return SharedCorpus(folder, file, [] if samples or config.generate.output else seeds)
