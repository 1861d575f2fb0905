"""Submit recipe=NAME, or a chain recipe=[generate,prepare_data,train], to Slurm with the other overrides."""

import re
import sys
from dataclasses import replace
from pathlib import Path

from megatron_ext.recipes.cli import RECIPES
from megatron_ext.recipes.launch import parse_arguments, reporting
from megatron_ext.recipes.overrides import expand_sweep, literal, load_config

from megatron_ext.config import Config
from megatron_ext.errors import require, require_choice
from megatron_ext.files import digest
from megatron_ext.slurm.script import job_script
from megatron_ext.slurm.submission import Job, submit_chain


def main() -> None:
    arguments = parse_arguments("submit", __doc__)
    if arguments.multirun:
        shared, sweep = expand_sweep(arguments.overrides)
    else:
        shared, sweep = arguments.overrides, [[]]
    # Every run is checked before any is queued.
    runs = [plan(shared, swept, arguments.config_dir) for swept in sweep]
    for config, jobs in runs:
        if config.dry_run:
            print("\n".join(job.script for job in jobs))
        else:
            submit_chain(jobs, config.slurm.after)


def plan(shared: list[str], swept: list[str], config_dir: str | None) -> tuple[Config, list[Job]]:
    config = load_config([*shared, *swept], config_dir)
    folder = config.folder.absolute()
    places = {"output_dir": folder}
    if swept:  # Each run has a folder of its own, and all share the tokens and the features.
        folder = folder / _folder_name(swept)
        places = {"output_dir": folder, "data.cache_dir": config.cache_folder, "features.dir": config.features_folder}
    ours = ("recipe", "dry_run", *places)
    overrides = [override for override in [*shared, *swept] if override.partition("=")[0].lstrip("+") not in ours]
    overrides += [literal(key, str(path.absolute())) for key, path in places.items()]
    overrides += [f"--config-dir={Path(config_dir).absolute()}"] if config_dir else []
    python = config.slurm.python or ("python" if config.slurm.container_image else sys.executable)
    jobs = []
    for recipe in _checked_recipes(replace(config, dry_run=False)):
        command = [python, "-m", f"megatron_ext.recipes.{recipe}", *overrides]
        slurm = config.slurm.without_gpus(config.data.workers) if recipe == "prepare_data" else config.slurm
        jobs.append(Job(recipe, folder, job_script(slurm, recipe, command, folder, config.train.exit_margin_s)))
    return config, jobs


def _checked_recipes(config: Config) -> list[str]:
    recipes = config.recipe if isinstance(config.recipe, list) else [config.recipe]
    require(recipes, "recipe=[] names nothing to submit.")
    for recipe in recipes:
        require_choice("recipe", recipe, [name for name in RECIPES if name != "submit"])
        config.check(recipe)
        if not (config.slurm.container_image or config.slurm.after):  # Its files may be there only when it starts.
            config.require_data_files(recipe)
    require(
        "generate" not in recipes[:-1] or config.trains_on_generated,
        "The later jobs would train on data.train, and not on what generate writes. Pass it as generate.prompts.",
    )
    return recipes


def _folder_name(swept: list[str]) -> str:
    name = "_".join(swept)
    plain = re.sub(r"[^\w=.+-]", "-", name, flags=re.ASCII)[:100]
    return plain if plain == name else f"{plain}-{digest(name)[:6]}"


if __name__ == "__main__":
    with reporting():
        main()
