"""What `submit` does before anything is queued. `test_slurm.py` has the rest."""

import re
import shlex

import pytest

from megatron_ext.api import load_config
from tests.support.runs import recipe


def recipe_words(script):
    line = next(line for line in script.replace("\\\n", "").splitlines() if line.startswith("srun "))
    words = shlex.split(line.removesuffix("&"))
    return words[words.index("-m") + 1 :]


def test_a_dry_run_prints_the_script_and_writes_nothing(tiny_run, tmp_path):
    slurm = ["slurm.nodes=2", "slurm.account=a", "+slurm.options.exclusive=true", "slurm.setup=['module load x']"]
    container = ["slurm.container_image=registry#image:1", "slurm.container_mounts=['/a b:/a b','/c:/c']"]
    script = recipe("submit", *tiny_run, *slurm, *container, "dry_run=true")
    expected = {'#SBATCH --nodes="2"', '#SBATCH --ntasks-per-node="8"', '#SBATCH --account="a"', "#SBATCH --exclusive"}
    assert expected | {"module load x"} <= set(script.splitlines())
    assert "'--container-mounts=/a b:/a b,/c:/c'" in script
    assert recipe_words(script)[0] == "megatron_ext.recipes.train"
    assert load_config(recipe_words(script)[1:]) == load_config([*tiny_run, *slurm, *container])
    assert not list(tmp_path.iterdir())


def test_the_job_that_prepares_data_asks_for_no_gpu(tiny_run):
    slurm = ["slurm.nodes=2", "slurm.partition=gpu", "slurm.cpu_partition=cpu", "+slurm.options={gres:gpu,qos:high}"]
    output = recipe("submit", *tiny_run, *slurm, "data.workers=3", "recipe=[prepare_data,train]", "dry_run=true")
    prepare, train = (dict(re.findall(r'#SBATCH --(\S+)="(.*)"', script)) for script in output.split("#!/bin/bash")[1:])
    keys = ("nodes", "ntasks-per-node", "cpus-per-task", "partition", "qos", "gpus-per-node", "gres")
    assert [prepare.get(key) for key in keys] == ["1", "1", "3", "cpu", "high", None, None]
    assert [train.get(key) for key in keys] == ["2", "8", None, "gpu", "high", "8", "gpu"]


def test_each_run_of_a_sweep_has_a_folder_and_all_share_the_features(tiny_run, tmp_path):
    scripts = recipe("submit", "-m", *tiny_run, "optimizer.lr=0.1,0.2", "dry_run=true").split("#!/bin/bash")[1:]
    configs = [load_config(recipe_words(script)[1:]) for script in scripts]
    assert [(c.optimizer.lr, c.folder.name) for c in configs] == [(0.1, "optimizer.lr=0.1"), (0.2, "optimizer.lr=0.2")]
    assert {config.features_folder for config in configs} == {tmp_path / "run" / "features"}


def planned(*overrides):
    """Each job of a sweep, as its recipe, its folder's name and its config."""
    scripts = recipe("submit", "-m", *overrides, "dry_run=true").split("#!/bin/bash")[1:]
    jobs = [(words[0].rpartition(".")[2], load_config(words[1:])) for words in map(recipe_words, scripts)]
    return [(name, config.folder.name) for name, config in jobs], [config for _, config in jobs]


def test_a_sweep_generates_each_corpus_once_and_a_run_that_has_begun_keeps_its_own(tiny_run, tiny_data, tmp_path):
    settings = [*tiny_run, "data.train=null", f"generate.prompts={tiny_data[0]}", "recipe=[generate,train]"]
    (tmp_path / "run" / "generate.max_new_tokens=9_train.seed=2" / "conversations.jsonl.parts").mkdir(parents=True)
    jobs, configs = planned(*settings, "generate.temperature=0", "generate.max_new_tokens=8,9", "train.seed=1,2")
    assert [(name, folder.replace("generate.max_new_tokens=", "")) for name, folder in jobs] == [
        ("generate", "generated_8"),
        ("train", "8_train.seed=1"),
        ("train", "8_train.seed=2"),
        ("generate", "generated_9"),
        ("train", "9_train.seed=1"),
        ("generate", "9_train.seed=2"),
        ("train", "9_train.seed=2"),
    ]
    files = [config.training_sources()[0].path for config in configs]
    assert [files.index(file) for file in files] == [0, 0, 0, 3, 3, 5, 5]
    assert [config.trains_on_generated for config in configs] == [True, False, False, True, False, True, True]
    assert [config.train.seed for config in configs] == [0, 1, 2, 0, 1, 2, 2]


def test_seeds_that_sample_their_corpus_each_have_their_own(tiny_run):
    jobs, _ = planned(*tiny_run, "data.train=null", "recipe=train", "train.seed=1,2")
    assert jobs == [("train", "train.seed=1"), ("train", "train.seed=2")]


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("train.epoch=1", "not a setting"),
        ("data.train=missing.jsonl", "No data file"),
        ("recipe=trian", "not one of"),
        ("recipe=[generate,train_eagle3]", "generate.prompts"),
        ("slurm.partition=a\n#SBATCH --wrap=id", "#SBATCH line"),
        ('slurm.job_name=a" --wrap="id', "#SBATCH line"),
        ("output_dir=a\nb", "#SBATCH line"),
        ("target.revision=a\n#SBATCH --hold", "line break"),
        ("slurm.time=1;id", "slurm.time"),
    ],
)
def test_what_is_wrong_is_refused_before_queueing(tiny_run, tmp_path, override, cause):
    output = recipe("submit", *tiny_run, override, succeeds=False, cwd=tmp_path)
    assert cause in output
    assert len(output.splitlines()) == 1
    assert not list(tmp_path.iterdir())
