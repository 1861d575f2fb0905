import pytest

from megatron_ext.api import UserError, load_config

PACKAGE = "# @package _global_\n"
SETTINGS = "slurm:\n  time: 4:00:00\n"


def load(tmp_path, text, group="experiment"):
    (tmp_path / group).mkdir()
    (tmp_path / group / "mine.yaml").write_bytes(text.encode())
    return load_config([f"{group}=mine"], tmp_path)


@pytest.mark.parametrize(
    "text",
    [
        PACKAGE + SETTINGS,
        "---\n" + PACKAGE + SETTINGS + "...\n",
        "%YAML 1.1\n--- " + PACKAGE + SETTINGS,
        "\ufeff" + (PACKAGE + "---\n" + SETTINGS).replace("\n", "\r\n"),
        "# A long comment.\n" * 99 + PACKAGE + "defaults:\n  - override /slurm: cpu\n" + SETTINGS,
    ],
    ids=["plain", "document", "directive", "windows", "comment"],
)
def test_a_file_as_people_write_it(tmp_path, text):
    assert load(tmp_path, text).slurm.time == "4:00:00"


def test_text_stays_as_it_was_typed_and_other_values_keep_their_types(tmp_path):
    slurm = "{account: 0123, partition: no, job_name: null, nodes: 0x2, options: {time-min: 1:00:00, exclusive: yes}}"
    data = "{train: {path: a, weight: 1.50}, template_args: {name: 1, enable_thinking: no}}"
    rest = "target: {revision: 12e3}\noptimizer: {lr: 1e-3}\noutput_dir: run-${target.revision}\n"
    config = load(tmp_path, f"{PACKAGE}slurm: {slurm}\ndata: {data}\n{rest}")
    slurm = config.slurm
    assert (slurm.account, slurm.partition, slurm.job_name, slurm.nodes) == ("0123", "no", None, 2)
    assert slurm.options == {"time-min": "1:00:00", "exclusive": True}
    assert (config.data.train["weight"], config.data.template_args) == (1.5, {"name": 1, "enable_thinking": False})
    assert (config.optimizer.lr, config.output_dir) == (1e-3, "run-12e3")


def test_deep_nesting_is_refused(tmp_path):
    deep = "[" * 600 + "]" * 600
    with pytest.raises(UserError, match="nests more than 20 levels"):
        load_config([f"data.train={deep}"])
    with pytest.raises(UserError, match="nests too deep"):
        load(tmp_path, f"{PACKAGE}data:\n  train: {deep}\n")


def test_a_groups_own_file(tmp_path):
    assert load(tmp_path, "---\ntime: 30:00\n", "slurm").slurm.time == "30:00"


@pytest.mark.parametrize(
    ("text", "cause"), [(SETTINGS, "# @package _global_"), (PACKAGE + "a: [", r"mine\.yaml.*line 2")]
)
def test_a_broken_file_is_refused_with_its_cause(tmp_path, text, cause):
    with pytest.raises(UserError, match=cause):
        load(tmp_path, text)
