"""What the plugin checks before it touches a weight, and how it undoes a load."""

import asyncio
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save
from torch import nn

from megatron_ext.serving.plugin.megatron_eagle_live.drafts import Slot, read_draft
from megatron_ext.serving.plugin.megatron_eagle_live.errors import Refusal
from megatron_ext.serving.plugin.megatron_eagle_live.follower import Follower, follow
from megatron_ext.serving.plugin.megatron_eagle_live.settings import Settings
from megatron_ext.serving.plugin.megatron_eagle_live.snapshot import Snapshot
from megatron_ext.serving.plugin.megatron_eagle_live.versions import look_at
from megatron_ext.serving.process import PLUGIN_FOLDER
from tests.support.swaps import DAMAGE, copy_of, point

SLOT = Slot(torch.float32, 1000, {"embed_tokens"})


@pytest.fixture
def first(tmp_path):
    stored = Path(__file__).parents[1] / "stored" / "v2_refresh" / "home"
    shutil.copytree(stored, tmp_path / "home", symlinks=True, copy_function=shutil.copyfile)
    return tmp_path / "home" / "versions" / "0001" / "draft"


def change(draft, **tensors):
    (draft / "model.safetensors").write_bytes(save(load_file(draft / "model.safetensors") | tensors))
    return draft


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_or_foreign_draft_is_refused_with_its_reason_and_remedy(first, kind):
    served, second = read_draft(first, SLOT, None).form, copy_of(first, 2)
    read_draft(second, SLOT, served)
    damage, reason, remedy = DAMAGE[kind]
    damage(second)
    with pytest.raises(Refusal) as refused:
        read_draft(second, SLOT, served)
    assert reason in refused.value.reason
    assert refused.value.remedy == remedy


def test_a_draft_may_be_stored_in_another_float_but_must_be_finite_in_the_servers(first):
    served = read_draft(first, SLOT, None).form
    large = torch.full(load_file(first / "model.safetensors")["norm.weight"].shape, 1e5, dtype=torch.bfloat16)
    change(first, **{"norm.weight": large})
    read_draft(first, SLOT, served)
    with pytest.raises(Refusal, match=r"not finite in torch\.float16"):
        read_draft(first, replace(SLOT, dtype=torch.float16), served)


def test_a_nan_is_found_in_fp8(first):
    with pytest.raises(Refusal, match="its fc is not finite"):
        read_draft(change(first, fc=torch.tensor([1, torch.nan]).to(torch.float8_e4m3fn)), SLOT, None)


def test_a_tensor_for_a_module_of_the_targets_is_never_loaded_and_must_not_change(first):
    slot = replace(SLOT, borrowed={"lm_head"})
    served = read_draft(first, slot, None)
    assert set(load_file(first / "model.safetensors")) - set(served.tensors) == {"lm_head.weight"}
    read_draft(first, slot, served.form)
    change(first, **{"lm_head.weight": 2 * load_file(first / "model.safetensors")["lm_head.weight"]})
    with pytest.raises(Refusal, match="the target's own"):
        read_draft(first, slot, served.form)


def test_a_file_that_changes_after_the_check_changes_nothing(first):
    draft = read_draft(first, SLOT, None)
    expected = {name: tensor.clone() for name, tensor in draft.tensors.items()}
    (first / "model.safetensors").write_bytes(b"")
    torch.testing.assert_close(draft.tensors, expected)


def a_layer():
    layer = nn.Linear(3, 2)
    layer.register_buffer("table", torch.ones(2), persistent=False)
    layer.fused, layer.kv_cache = 2 * layer.weight.data, torch.zeros(1)
    return layer


def test_a_snapshot_puts_back_values_tensors_and_attributes_but_no_kv_cache():
    layer = a_layer()
    weight, values, snapshot = layer.weight, layer.weight.detach().clone(), Snapshot({"layer": layer})
    layer.weight.data.zero_()
    layer.kv_cache += 1
    assert snapshot.first_changed() == "layer.weight"
    layer.weight, layer.fused, layer.packed = nn.Parameter(torch.empty(1, device="meta")), None, True
    del layer.table
    snapshot.restore()
    assert layer.weight is weight and torch.equal(weight, values) and torch.equal(layer.fused, 2 * values)
    assert (layer.table.sum(), layer.kv_cache, hasattr(layer, "packed")) == (2, 1, False)
    assert list(layer.state_dict()) == ["weight", "bias"]


def test_a_rebuilt_tensor_goes_where_a_cuda_graph_would_read_it():
    layer = a_layer()
    captured, snapshot = (layer.fused, layer.bias.data), Snapshot({"layer": layer})
    layer.fused, layer.bias.data = torch.ones(2, 3), torch.full((2,), torch.nan)
    snapshot.keep_addresses()
    assert [one.data_ptr() for one in (layer.fused, layer.bias)] == [one.data_ptr() for one in captured]
    assert captured[0].sum() == 6
    with pytest.raises(RuntimeError, match=r"layer\.bias not finite"):
        snapshot.require_finite()
    layer.fused = torch.ones(1, 3)
    with pytest.raises(RuntimeError, match=r"shape, dtype or device of layer\.fused"):
        snapshot.keep_addresses()


class Engines:
    """Two data-parallel engines of two workers each. The last worker has its own `answers` for some steps."""

    def __init__(self):
        self.steps, self.answers, self.digest, self.engine_core, self.client_index = [], {}, "first", self, 0
        self.vllm_config = SimpleNamespace(cache_config=SimpleNamespace(enable_prefix_caching=True))

    async def call_utility_all_async(self, _utility, _method, _timeout, arguments, _options):
        self.steps.append(step := arguments[0])
        usual = {"result": self.digest if step == "digest" else None}
        return [[usual, usual], [usual, self.answers.get(step, lambda: None)() or usual]]

    async def reset_prefix_cache(self, reset_running_requests):
        self.steps.append("reset")


class Recorder:
    def __init__(self):
        self.versions, self.is_current = [], SimpleNamespace(set=lambda _: None)
        self.begin = self.versions.append

    async def record(self):
        pass


def after_a_promotion(first, rehearsal=None, **answers):
    """Returns the steps that the workers were given, and the versions that were then said to be served."""
    engines, recorder, home = Engines(), Recorder(), first.parents[2]

    async def promote():
        follower = Follower(engines, Settings(home), recorder)
        engines.answers = rehearsal or {}
        await follower.rehearse()
        engines.steps, engines.answers, engines.digest = [], answers, "second"
        point(home, copy_of(first, 2))
        await follower.react_to(look_at(home / "current"))

    asyncio.run(promote())
    return engines.steps, recorder.versions


def test_a_draft_that_every_worker_has_checked_is_loaded_and_the_old_keys_are_dropped(first):
    assert after_a_promotion(first) == (["read", "digest", "load", "forget", "reset"], [1, 2])


@pytest.mark.parametrize("fault", ["refuses", "reads other bytes", "sees a write"])
def test_nothing_is_loaded_anywhere_if_one_worker_of_the_last_engine(first, fault, caplog):
    digest = {
        "refuses": lambda: {"reason": "it is odd", "remedy": "replace"},
        "reads other bytes": lambda: {"result": "third"},
        "sees a write": lambda: (first.parents[2] / "current" / "config.json").write_text("{}") and None,
    }[fault]
    assert after_a_promotion(first, digest=digest) == (["read", "digest", "forget"], [1])
    assert ("it is odd on 1 of 4 workers" if fault == "refuses" else "its files changed") in caplog.text


def test_a_server_that_fails_its_rehearsal_never_swaps_and_asks_for_a_restart(first, caplog):
    rehearsal = {"load": lambda: {"reason": "it is odd", "remedy": "restart"}}
    # The link is younger than this process, so nobody knows which draft vLLM loaded.
    assert after_a_promotion(first, rehearsal) == ([], [1, None])
    assert "it is odd" in caplog.messages[-1] and "A restart is needed" in caplog.messages[-1]


def test_a_server_without_a_draft_asks_for_a_restart_once_there_is_one(first, caplog):
    engines = Engines()
    engines.vllm_config.speculative_config = None
    asyncio.run(follow(engines, Settings(first.parents[2])))
    assert "A restart is needed" in caplog.text and not engines.steps


@pytest.mark.slow
def test_a_vllm_with_other_insides_is_refused_as_its_worker_starts(tmp_path):
    (tmp_path / "vllm.py").touch()
    command = [sys.executable, "-c", "import megatron_eagle_live.worker"]
    done = subprocess.run(command, env={"PYTHONPATH": f"{tmp_path}:{PLUGIN_FOLDER}"}, capture_output=True, text=True)
    assert done.returncode and "This vLLM has no vllm.v1.worker" in done.stderr
