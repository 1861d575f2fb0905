import re
import shutil

import pytest
from megatron_ext.recipes.overrides import CONF, expand_sweep, literal, settings
from omegaconf import OmegaConf

from megatron_ext.api import UserError, export, load_config
from megatron_ext.config import DEVICE_KEYS, RULED_KEYS, Config
from megatron_ext.run.folder import require_no_run_in_former_default
from megatron_ext.settings.defaults import with_method_defaults
from tests.support.runs import ROOT


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("train.epoch=3", "Did you mean train.epochs"),
        ("+train.speed=3", "train.speed is not a setting"),
        ("+extra.key=3", "extra is not a setting"),
        ("train.epochs=many", "train.epochs.*Integer"),
        ("train.epochs=0", "above 0"),
        ("optimizer.lr=nan", "optimizer.lr"),
        ("optimizer.lr=1,2", "has a comma"),
        ("optimizer=sgd", "adamw, muon"),
        ("draft.taps=[3,2,1]", "rising"),
        ("draft.taps=[1,2", "can't be parsed"),
        ("features.cache=sometimes", "auto, always, never"),
        ("data.train=[{file:a}]", "only the keys path"),
        ("epochs", "key=value"),
        ("parallel=fsdp precision=fp16", "fp16"),
        ("precision=bf16_precision_aware", "sharded masters"),
        ("precision.exp_avg_dtype=bf16", "bf16_precision_aware"),
        ("generate.server=http://me:secret@host/v1", "api_key_env"),
        ("+slurm.options.wrap=id", "slurm.options.* the script"),
    ],
)
def test_a_bad_setting_is_refused_in_one_line(overrides, message):
    with pytest.raises(UserError, match=message) as refusal:
        load_config(overrides.split())
    assert "\n" not in str(refusal.value)
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize("text", ["a b", "données (1)", "it's", 'a"b', "a[1]", "$HOME", "`id`;x", "a=b", "1e3", "true"])
def test_a_path_needs_no_hydra_quoting(text):
    assert load_config([f"output_dir={text}"]).output_dir == text


@pytest.mark.parametrize("text", ["${HOME}", "a\\${x}\\", "[a,b]", "'", "null", " a\nb "])
def test_any_text_survives_as_a_literal(text):
    assert load_config([literal("output_dir", text)]).output_dir == text


@pytest.mark.parametrize("path", sorted(CONF.glob("*/*.yaml")), ids=lambda path: f"{path.parent.name}={path.stem}")
def test_every_group_composes_and_the_command_line_wins(path):
    config = load_config(
        ["parallel=distributed_optimizer", "precision=bf16", "train.epochs=9", f"{path.parent.name}={path.stem}"]
    )
    assert config.train.epochs == 9


def test_a_config_folder_of_the_users_own(tmp_path):
    (tmp_path / "my configs" / "experiment").mkdir(parents=True)
    (tmp_path / "my configs" / "experiment" / "mine.yaml").write_text("# @package _global_\ntrain: {seed: 5}\n")
    assert load_config(["experiment=mine"], tmp_path / "my configs").train.seed == 5


def test_a_sweep_is_every_combination():
    shared, runs = expand_sweep(["draft.taps=[1,2,3]", "train.seed=0,1", "optimizer=adamw,muon"])
    assert shared == ["draft.taps=[1,2,3]"]
    assert runs == [[f"train.seed={seed}", f"optimizer={name}"] for seed in "01" for name in ("adamw", "muon")]


def test_the_manual_has_every_key_with_its_default_and_no_other():
    keys = (ROOT / "docs" / "configuration.md").read_text().partition("## Keys")[2]
    listed = {}
    for row in re.findall(r"^\| (`.*?) \| (.*?) \|", keys, re.MULTILINE):
        names, defaults = (re.findall(r"`(.*?)`", cell) for cell in row)
        listed |= zip(names, (OmegaConf.from_dotlist([f"a={text}"]).a for text in defaults), strict=True)
    assert listed == dict(settings()) | dict.fromkeys([*RULED_KEYS, *DEVICE_KEYS], "rule")


@pytest.mark.parametrize("method", ["dspark", "dflash"])
def test_a_method_brings_its_defaults_however_it_is_chosen(method, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    by_group, by_script = load_config([f"draft={method}"]), load_config([])
    by_script.draft.method = method
    assert by_group == load_config([f"draft.method={method}"]) == with_method_defaults(by_script)
    assert (by_group.draft.fc_norm, load_config([]).draft.fc_norm) == (False, True)
    assert (by_group.output_dir, by_group.draft.loss != "cross_entropy") == (f"outputs/{method}", True)


def test_the_users_value_wins_even_if_it_is_another_methods_default():
    typed = load_config(["draft=dspark", "draft.loss=cross_entropy", "draft.vocab_size=32000"])
    scripted = load_config(["draft=dspark"])
    scripted.draft.loss, scripted.draft.vocab_size = "cross_entropy", 32_000
    for config in map(with_method_defaults, (typed, scripted)):
        assert (config.draft.loss, config.draft.vocab_size) == ("cross_entropy", 32_000)
        assert "draft.vocab_size" not in config.pending()


def test_a_run_in_the_former_default_folder_does_not_silently_start_again(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "tests" / "stored" / "v1_dspark", "outputs/eagle3")
    with pytest.raises(UserError, match="output_dir=outputs/eagle3"):
        export(load_config(["draft=dspark"]))
    for other in (["draft=dflash"], ["draft=dspark", "output_dir=outputs/dspark"]):
        require_no_run_in_former_default(load_config(other))


def test_a_bare_config_is_what_a_user_gets():
    assert Config().as_dict() == load_config([]).as_dict()


def test_only_the_settings_package_writes_a_config():
    """`fill` and its kin return a changed copy. An assignment to a key would change a config that others hold."""
    writes = re.compile(
        rf"config\.fill(_each|_pending)?\(|\bconfig\.({'|'.join(vars(Config()))})(\.\w+)*(, [\w.]+)* = |"
        r"session\.config(\.\w+)* = "
    )
    sources = [path for folder in ("megatron_ext", "recipes") for path in (ROOT / folder).rglob("*.py")]
    assert {path.parent.name for path in sources if writes.search(path.read_text())} == {"settings"}
