"""Loading from a mirror of the hub, and from its cache with no request and no code that wasn't asked for."""

import json
import shutil

import pytest
import torch
import transformers
from huggingface_hub import constants, hf_hub_download, snapshot_download
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from transformers.integrations import hub_kernels, peft
from transformers.models.auto import auto_factory

from megatron_ext.errors import UserError
from megatron_ext.target.config import TargetConfig
from megatron_ext.target.files import TargetFiles
from megatron_ext.target.hub import locate
from megatron_ext.target.size import measure
from tests.support.drafts import relative_error
from tests.support.hub import mirror
from tests.support.targets import load_target, save_target
from tests.unit_tests.target.test_checkpoints import final_states, save_adapter, weights_in

ASKS_FOR_THE_DEVICE = not transformers.__version__.startswith("5.17.")  # The oldest has no such function.
KINDS = ["whole", "unlisted", "bare"]
OWN_TOKENIZER = """
from transformers import PreTrainedTokenizer

from .alphabet import LETTERS


class Letters(PreTrainedTokenizer):
    vocab_size = len(LETTERS)

    def get_vocab(self):
        return {letter: place for place, letter in enumerate(LETTERS)}

    def _tokenize(self, text):
        return list(text)

    def _convert_token_to_id(self, token):
        return LETTERS.index(token)
"""


@pytest.fixture
def base(tmp_path):
    return save_target(tmp_path / "base", num_hidden_layers=2)


@pytest.fixture
def hub(request, tmp_path, base):
    with mirror(tmp_path / "cache", getattr(request, "param", "whole")) as hub:
        hub.repositories["me/base"] = base
        yield hub


def amend(folder, name="config.json", **keys):
    (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | keys))


@pytest.mark.parametrize("hub", KINDS, indirect=True)
@pytest.mark.parametrize("sharded", [False, True])
def test_a_target_loads_from_any_mirror_and_then_asks_it_nothing(hub, base, sharded, monkeypatch):
    expected = final_states(base)
    if sharded:
        model = AutoModelForCausalLM.from_pretrained(base)
        model.save_pretrained(base, max_shard_size="40KB")
        (base / "model.safetensors").unlink(missing_ok=True)
    (base / "pytorch_model.bin").write_text("a pickle")
    files = TargetFiles(TargetConfig("me/base"))
    assert not list(files.folder.glob("*.safetensors"))
    assert torch.equal(final_states("me/base"), expected)
    assert {path.name for path in files.folder.iterdir()} == {p.name for p in base.iterdir()} - {"pytorch_model.bin"}
    assert all("me/base" in path for path in hub.asked)

    hub.asked.clear()
    monkeypatch.setattr(hub_kernels, "get_device_type", lambda *_, **__: "cuda", raising=ASKS_FOR_THE_DEVICE)
    assert torch.equal(final_states("me/base"), expected)
    assert TargetFiles(TargetConfig("me/base")).tokenizer.chat_template
    assert hub.asked == []


@pytest.mark.parametrize("hub", KINDS, indirect=True)
def test_a_cache_that_has_only_the_config_is_filled(hub, base):
    hf_hub_download("me/base", "config.json")
    assert TargetFiles(TargetConfig("me/base")).tokenizer.chat_template
    assert torch.equal(final_states("me/base"), final_states(base))


def test_a_cache_that_lacks_only_what_no_model_reads_is_whole(hub, base):
    (base / "trainer_state.json").write_text("{}")
    snapshot_download("me/base", ignore_patterns=["trainer_state.json"])
    hub.asked.clear()
    assert TargetFiles(TargetConfig("me/base")).weight_files
    assert hub.asked == []


@pytest.mark.parametrize("hub", KINDS, indirect=True)
def test_a_draft_is_the_hubs_newest_or_with_no_network_the_caches(hub, base, monkeypatch):
    def weights():
        return (locate("draft.path", "me/base", None, ["config.json", "model*.safetensors"]) / name).read_bytes()

    name, old = "model.safetensors", (base / "model.safetensors").read_bytes()
    assert weights() == old
    save_target(base, seed=1, num_hidden_layers=2)
    assert weights() == (base / name).read_bytes() != old
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert weights() == (base / name).read_bytes()
    with pytest.raises(UserError, match=r"target\.name=me/other .*offline"):
        TargetFiles(TargetConfig("me/other"))


@pytest.mark.parametrize("hub", ["unlisted"], indirect=True)
def test_an_adapter_and_a_tokenizers_own_code_load_with_no_listing(hub, base, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path.parent / "modules"))
    expected = final_states(save_adapter(base))
    hub.repositories["me/adapter"] = save_adapter(base, base_model_name_or_path="me/base")
    assert torch.equal(final_states("me/adapter"), expected)

    own = hub.repositories["me/own"] = shutil.copytree(base, tmp_path / "own")
    (own / "tokenizer.json").unlink()
    (own / "letters.py").write_text(OWN_TOKENIZER)
    (own / "alphabet.py").write_text("LETTERS = 'abc'")
    named = {"tokenizer_class": "Letters", "auto_map": {"AutoTokenizer": ["letters.Letters", None]}}
    (own / "tokenizer_config.json").write_text(json.dumps(named))
    assert not list(TargetFiles(TargetConfig("me/own")).folder.glob("*.py"))
    assert TargetFiles(TargetConfig("me/own", trust_remote_code=True)).tokenizer.encode("cab") == [2, 0, 1]


@pytest.mark.parametrize("hub", ["unlisted"], indirect=True)
def test_a_mirrors_fault_is_not_taken_for_a_missing_file(hub):
    hub.failing["chat_template.jinja"] = 400
    for name in ("me/base", "me/nothing"):
        with pytest.raises(UserError, match=f"{name} .*folder.*hub"):
            TargetFiles(TargetConfig(name))


def test_a_target_that_changes_between_its_config_and_its_weights_is_not_mixed(hub, base):
    files = TargetFiles(TargetConfig("me/base"))
    save_target(base, num_hidden_layers=3)
    with pytest.raises(UserError, match="changed on the hub"):
        _ = files.weight_files
    assert torch.equal(final_states("me/base"), final_states(base))


def test_a_config_chooses_no_kernel_and_no_other_weights(hub, base):
    expected = final_states(base)
    save_file({name: 2 * weight for name, weight in weights_in(base).items()}, base / "other.safetensors")
    amend(base, attn_implementation="kernels-community/flash-attn2", transformers_weights="other.safetensors")
    assert measure(TargetFiles(TargetConfig(str(base)))).layers == 2
    assert torch.equal(final_states(base), expected)
    assert hub.asked == []


def test_flash_attention_that_is_not_installed_is_not_fetched(hub, base):
    with pytest.raises(UserError, match=r"(?i)flash.?att"):
        load_target(base, [], attention="flash_attention_2")
    assert hub.asked == []


def test_with_peft_installed_an_adapter_beside_whole_weights_is_left_out(base, monkeypatch):
    expected = final_states(base)
    shutil.copytree(save_adapter(base), base, dirs_exist_ok=True)
    for module in (auto_factory, peft):
        monkeypatch.setattr(module, "is_peft_available", lambda: True)
    assert torch.equal(final_states(base), expected)


def test_fp8_is_unpacked_and_needs_no_kernel(hub, base, monkeypatch):
    weights, packed = weights_in(base), {}
    for name in [name for name in weights if name.endswith("proj.weight")]:
        scale = weights[name].abs().max() / 448
        packed[name] = (weights[name] / scale).to(torch.float8_e4m3fn)
        packed[f"{name}_scale_inv"] = scale.expand(*(size // 16 for size in weights[name].shape)).clone()
        weights[name] = packed[name].float() * scale
    save_file(weights, base / "model.safetensors")
    expected = final_states(base)
    save_file(weights | packed, base / "model.safetensors")
    amend(base, quantization_config={"quant_method": "fp8", "weight_block_size": [16, 16]})
    # With a GPU, the quantiser would keep the weights packed.
    quantiser = "transformers.quantizers.quantizer_finegrained_fp8.FineGrainedFP8HfQuantizer"
    monkeypatch.setattr(f"{quantiser}.validate_environment", lambda *_, **__: None)
    assert relative_error(final_states(base), expected) < 1e-5
    assert hub.asked == []


def test_mxfp4_is_unpacked_and_needs_no_kernel(hub, tmp_path):
    folder = save_target(tmp_path / "oss", "gpt_oss", num_hidden_layers=2, intermediate_size=32)
    weights, packed = load_file(folder / "model.safetensors"), {}
    for name in [name for name in weights if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, _, outputs = weights[name].shape
        packed[f"{name}_blocks"] = torch.full((experts, outputs, 1, 16), 0x22, dtype=torch.uint8)  # Two ones a byte.
        packed[f"{name}_scales"] = torch.full((experts, outputs, 1), 127 - 4, dtype=torch.uint8)
        weights[name] = torch.full_like(weights[name], 2**-4)
    weights = {name: weight.clone() for name, weight in weights.items()}
    save_file(weights, folder / "model.safetensors")
    expected = final_states(folder)
    rest = {name: weight for name, weight in weights.items() if f"{name}_blocks" not in packed}
    save_file(rest | packed, folder / "model.safetensors")
    amend(folder, quantization_config={"quant_method": "mxfp4"})
    assert relative_error(final_states(folder), expected) < 1e-5
    assert hub.asked == []
