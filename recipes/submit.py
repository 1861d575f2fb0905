"""Submit recipe=NAME, or a chain recipe=[generate,prepare_data,train], to Slurm with the other overrides."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from megatron_ext.recipes.cli import RECIPES
from megatron_ext.recipes.launch import logged_exit, parse_arguments
from megatron_ext.recipes.overrides import expand_sweep, key_of, literal, load_config
from megatron_ext.recipes.sweeps import folder_name, shared_corpus

from megatron_ext.config import Config
from megatron_ext.errors import require, require_choice
from megatron_ext.run.folder import RunFolder, require_no_run_in_former_default
from megatron_ext.settings.defaults import with_refresh_defaults
from megatron_ext.slurm.config import SlurmConfig
from megatron_ext.slurm.schedule import install, scrontab_entry, submitting_script
from megatron_ext.slurm.submission import Job, submit


def main() -> None:
    arguments = parse_arguments("submit", __doc__)
    if arguments.multirun:
        shared, sweep = expand_sweep(arguments.overrides)
    else:
        shared, sweep = arguments.overrides, [[]]
    # Every run is checked before any is queued.
    runs = [plan(shared, swept, arguments.config_dir) for swept in sweep]
    if runs[0][0].slurm.schedule:
        require(not arguments.multirun, "A sweep can't recur. Remove slurm.schedule or --multirun.")
        _schedule(runs[0][0], shared, arguments.config_dir)
        return
    generating: dict[Path, str] = {}
    for config, common, jobs in runs:
        queue, after = _show if config.dry_run else partial(submit, save=_save), config.slurm.after
        if common:
            if common.folder not in generating:
                generating[common.folder] = queue(common, after)
            after = generating[common.folder]
        for job in jobs:
            after = queue(job, after)


def _schedule(config: Config, overrides: Sequence[str], config_dir: str | None) -> None:
    """Installs the scrontab entry that submits these overrides, or in a dry run prints it."""
    words = [override for override in overrides if key_of(override) not in ("slurm.schedule", "dry_run")]
    words += ["slurm.schedule=null", *([f"--config-dir={Path(config_dir).absolute()}"] if config_dir else [])]
    folder, name = RunFolder(config.folder.absolute()), "slurm/scheduled.sh"
    entry = scrontab_entry(config.slurm, folder / name)
    script = submitting_script(config.slurm, [sys.executable, "-m", "megatron_ext.recipes.submit", *words])
    folder.write(name, script, private=True)  # The printed entry needs it too.
    if not config.dry_run:
        install(entry, folder / name)
        print("Installed in your scrontab, which `scrontab -e` edits:")
    print(entry, end="")


def _save(job: Job) -> Path:
    folder, name = RunFolder(job.folder), f"slurm/{job.recipe}.sbatch"
    folder.write(name, job.script, private=True)  # slurm.setup and the overrides may hold a token.
    return folder / name


def _show(job: Job, after: str | None) -> str:
    print(job.script)
    return ""


def plan(shared: list[str], swept: list[str], config_dir: str | None) -> tuple[Config, Job | None, list[Job]]:
    """Returns one run's config, the job that generates a shared corpus, if any, and the run's own jobs."""
    overrides = [*shared, *swept]
    config = load_config(overrides, config_dir)
    recipes, common = _checked_recipes(replace(config, dry_run=False)), None
    if "refresh" in recipes:
        config = with_refresh_defaults(config)
    elif not swept and "rollback" not in recipes:  # The jobs are given their folder, so they can't check this.
        require_no_run_in_former_default(config)
    places = {"output_dir": config.folder}
    if swept:  # Each run has a folder of its own, and all share the tokens and the features.
        places["output_dir"] /= folder_name(swept)
        places |= {"data.cache_dir": config.cache_folder, "features.dir": config.features_folder}
    if swept and (corpus := shared_corpus(config, recipes, swept)):
        asked = [override for override in overrides if override not in corpus.seeds]
        common = _job(config, "generate", asked, places | {"output_dir": corpus.folder}, config_dir)
        # The runs read its file as they would any other, since only one run at a time may generate into it.
        recipes = [recipe for recipe in recipes if recipe != "generate"]
        overrides += ["generate.prompts=null", "generate.output=null"]
        places["data.train"] = corpus.file
    return config, common, [_job(config, recipe, overrides, places, config_dir) for recipe in recipes]


def _job(config: Config, recipe: str, overrides: Sequence[str], places: dict[str, Path], config_dir: str | None) -> Job:
    """Builds the job for one recipe. The paths in `places` replace any overrides of the same keys."""
    words = [override for override in overrides if key_of(override) not in ("recipe", "dry_run", *places)]
    words += [literal(key, str(path.absolute())) for key, path in places.items()]
    words += [f"--config-dir={Path(config_dir).absolute()}"] if config_dir else []
    slurm = _allocation(config, recipe)
    python = slurm.python or ("python" if slurm.container_image else sys.executable)
    command, folder = [python, "-m", f"megatron_ext.recipes.{recipe}", *words], places["output_dir"].absolute()
    return Job(recipe, folder, slurm, command, config.train.exit_margin_s, uses_gpus=recipe != "prepare_data")


def _allocation(config: Config, recipe: str) -> SlurmConfig:
    if recipe == "prepare_data":
        return config.slurm.without_gpus(config.data.workers)
    if recipe == "measure_speedup":
        return config.slurm.for_one_engine(config.engine.tensor_parallel)
    return config.slurm


def _checked_recipes(config: Config) -> list[str]:
    recipes = config.recipe if isinstance(config.recipe, list) else [config.recipe]
    require(recipes, "recipe=[] names nothing to submit.")
    for recipe in recipes:
        require_choice("recipe", recipe, [name for name in RECIPES if name != "submit"])
        stage = recipe.removesuffix("_eagle3")
        config.check(stage)
        if not (config.slurm.container_image or config.slurm.after):  # Its files may be there only when it starts.
            config.inputs(stage)
    require(
        "generate" not in recipes[:-1] or config.trains_on_generated,
        "The later jobs would train on data.train, and not on what generate writes. Pass it as generate.prompts.",
    )
    return recipes


if __name__ == "__main__":
    with logged_exit():
        main()
