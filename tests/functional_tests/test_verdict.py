"""Whether a job fits: the dry run's verdict and its remedy, and the same check in a real run."""

import re
import shlex
import shutil

import pytest
from safetensors.torch import load_file

from megatron_ext.api import UserError
from megatron_ext.run import device
from tests.support.large_models import save_with_tokenizer
from tests.support.runs import recipe, train
from tests.support.targets import conversations, save_target, write_lines

ONE_H100 = ["plan.gpu=h100", "slurm.gpus_per_node=1"]
ENGINE = ["engine.python=/no/such/python"]


@pytest.fixture
def planning(tmp_path, monkeypatch):
    """Gives the settings of a dry run for a large model, which generates its own data. The disk has 1 GB free."""
    usage = shutil.disk_usage(tmp_path)._replace(free=10**9)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    return lambda model: [
        f"target.name={save_with_tokenizer(model, tmp_path / model)}",
        f"output_dir={tmp_path / 'run'}",
        "generate.num_prompts=200000",
        "dry_run=true",
    ]


def remedy(*settings):
    with pytest.raises(UserError, match="does not fit") as refusal:
        train(*settings)
    return shlex.split(str(refusal.value).rpartition(" with: ")[2])


def shown(log):
    return dict(re.findall(r"^ +(\S+)=(\S+), from \w", log.text, re.MULTILINE))


def hours(log):
    found = re.findall(r"([\d.]+) for (generating|training|evaluating)", log.text)
    return {part: float(value) for value, part in found}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "settings", "keys"),
    [
        ("llama-70b", ENGINE, "slurm.gpus_per_node=8 engine.tensor_parallel=8 parallel.name=distributed_optimizer"),
        ("qwen3-235b-fp8", [], "slurm.nodes=2 slurm.gpus_per_node=8 target.shard=true"),
        (
            "qwen3-235b-fp8",
            ENGINE,
            """slurm.gpus_per_node=8 engine.tensor_parallel=8 'engine.args=["--enable-expert-parallel"]'""",
        ),
    ],
)
def test_a_large_model_on_one_h100_is_refused_with_keys_that_are_accepted(planning, log, model, settings, keys):
    settings = [*planning(model), *ONE_H100, *settings]
    change = remedy(*settings)
    assert change == shlex.split(keys)
    train(*settings, *change)
    assert "The job fits on" in log.records[-1].message


@pytest.mark.slow
def test_a_refusal_is_the_last_line_and_the_exit_status(planning, tmp_path):
    last = recipe("train", *planning("llama-70b"), *ONE_H100, *ENGINE, succeeds=False).splitlines()[-1]
    assert "does not fit on 1 x h100: the engine beside training needs 14" in last
    assert "The largest part is the engine's weights, at 141.11 GB" in last
    assert not (tmp_path / "run").exists()


def test_sizes_that_the_user_set_are_lowered_before_a_gpu_is_added(planning):
    settings = [*planning("qwen3-8b"), *ONE_H100, "train.micro_batch_tokens=200000", "draft.chunk_rows=2000000"]
    change = remedy(*settings)
    assert [key.partition("=")[0] for key in change] == ["train.micro_batch_tokens", "draft.chunk_rows"]
    train(*settings, *change)


def test_a_cache_is_the_remedy_if_the_disk_holds_it(planning, tmp_path):
    data = write_lines(tmp_path / "data.jsonl", conversations(8))
    settings = [*planning("qwen3-8b"), "slurm.gpus_per_node=1", "plan.gpu=a10", f"data.train={data}"]
    settings += ["data.held_out=0", "draft.intermediate_size=12288", "draft.vocab_size=32768", "draft.taps=[2,18,33]"]
    assert remedy(*settings) == ["features.cache=always"]
    assert "features.cache=always" not in remedy(*settings, "data.train=null")


@pytest.mark.slow
def test_an_engines_own_flags_count(planning):
    settings = [*planning("llama-70b"), *ENGINE, "plan.gpu=h100", "slurm.gpus_per_node=4", "engine.tensor_parallel=4"]
    settings += ["parallel=distributed_optimizer"]
    remedy(*settings)
    train(*settings, "engine.args=[--quantization,fp8]")
    train(*settings, "engine.args=['--gpu-memory-utilization=0.55']")
    with pytest.raises(UserError, match="tensor_parallel=4 doesn't divide the 2 GPUs of a node"):
        train(*settings, "slurm.gpus_per_node=2", "engine.args=[-q,fp8]")


def test_the_planned_card_decides_the_precision_the_sizes_and_the_cost(planning, log):
    found = {}
    for card in ("h100", "a100-40gb"):
        log.clear()
        train(*planning("qwen3-8b"), "slurm.gpus_per_node=1", f"plan.gpu={card}")
        found[card] = shown(log), hours(log)
    (large, on_large), (small, on_small) = found.values()
    assert (large["target.fp8"], small["target.fp8"], small["draft.kernels"]) == ("true", "false", "triton")
    assert int(large["draft.chunk_rows"]) > int(small["draft.chunk_rows"])
    # The target writes 641 tokens for each prompt. A full batch wrote 11,329 a second, at three times the context.
    assert 0.6 < on_large["generating"] / (200_000 * 641 / 11_329 / 3600) < 1
    assert 2 < on_small["training"] / on_large["training"] < 5


@pytest.mark.parametrize("generates", [False, True])
def test_a_real_run_is_refused_before_any_weights_are_read(planning, tiny_data, generates):
    data = "generate.num_prompts=10" if generates else f"data.train={tiny_data[0]}"
    with pytest.raises(UserError, match=r"does not fit on 1 x cpu: .* The largest part is the target's layers"):
        train(*planning("qwen3-235b-fp8"), data, "dry_run=false", "parallel.device=cpu")


def test_a_real_run_only_warns_within_the_estimates_error(tiny_run, monkeypatch, log):
    settings = [*tiny_run, "train.max_steps=1", "train.micro_batch_tokens=1024", "draft.chunk_rows=2048"]
    train(*settings, "dry_run=true")
    size, unit = re.search(r"memory per device: (\S+) (.)B", log.text).groups()
    tensors = float(size) * {"M": 1e6, "G": 1e9}[unit]
    monkeypatch.setattr(device, "own_bytes", lambda _: tensors / 1.25)
    with pytest.raises(UserError, match="does not fit on 1 x cpu"):
        train(*settings)
    monkeypatch.setattr(device, "own_bytes", lambda _: tensors / 1.05)
    assert train(*settings).draft.exists()
    assert "The job may run out of memory on 1 x cpu" in log.text


def test_a_remedy_never_quotes_the_users_flags(planning):
    with pytest.raises(UserError, match=r"Add --enable-expert-parallel to engine\.args") as refusal:
        train(*planning("qwen3-235b-fp8"), *ONE_H100, *ENGINE, "engine.args=[--hf-token,secret]")
    assert "secret" not in str(refusal.value)


def test_a_run_that_saw_little_of_its_data_says_so(tiny_run, log):
    train(*tiny_run, "train.max_steps=4", "dry_run=true")
    assert "of its data" not in log.text
    for dry_run, verb in (("true", "would see"), ("false", "saw")):
        train(*tiny_run, "train.max_steps=1", f"dry_run={dry_run}")
        assert f"The run {verb} only 20% of its data: 1 of an epoch's 5 steps" in log.text


@pytest.mark.parametrize("kind", ["gemma4_text", "gpt_oss", "llama4_text"])
def test_an_engine_on_a_cpu_holds_the_weights_of_the_targets_files(tiny_run, tmp_path, log, kind):
    target = save_target(tmp_path / "target", kind)
    train(*tiny_run, f"target.name={target}", *ENGINE, "dry_run=true")
    stored = sum(tensor.nbytes for tensor in load_file(target / "model.safetensors").values())
    assert float(re.search(r"engine's weights (\S+) MB", log.text)[1]) == pytest.approx(stored / 1e6, abs=0.01)
