"""The launch line: its number of draft tokens and its flags, on the card, in the log and in the report."""

import html
import json
import re
import shutil

import pytest
from transformers import AutoConfig, PreTrainedConfig

from megatron_ext import api
from megatron_ext.files import read_json, read_sealed, write_sealed
from megatron_ext.stages.measure_speedup import _publish
from megatron_ext.target.files import has_only_full_attention, has_windows_and_no_recurrence
from tests.support.mtp import save_target_with_head
from tests.support.runs import ROOT, export, train
from tests.support.targets import greedy_rows, save_target, write_lines
from tests.support.weeks import Site, predictable_target

FLAG = "--disable-hybrid-kv-cache-manager"
ON_A_GPU = ["plan.gpu=h100"]
"""A CPU's rates are measured, and so differ from run to run."""
WINDOWS = {"use_sliding_window": True, "sliding_window": 16, "max_window_layers": 3}


def counts_on_the_lines(folder, log):
    """SGLang's too, where a page has its line."""
    pages = [log.text, *((folder / name).read_text() for name in ("draft/README.md", "report.html"))]
    pattern = r'(?:"num_speculative_tokens":|--speculative-num-steps) (\d+)'
    return [list(map(int, re.findall(pattern, html.unescape(page)))) for page in pages]


def test_every_line_has_the_recommended_number_and_then_the_measured_one(tiny_run, tiny_target, tmp_path, log):
    data = write_lines(tmp_path / "answers.jsonl", greedy_rows(tiny_target, ["red", "blue fish", "one", "sky"], 12))
    settings = [*tiny_run, f"data.train={data}", f"data.eval={data}", "eval.seen=true", "eval.every=null", *ON_A_GPU]
    settings += ["train.epochs=null", "train.max_steps=30", "optimizer.lr=1e-2", "eval.num_draft_tokens=12"]
    result, folder = train(*settings, "eval.max_new_tokens=8"), tmp_path / "run"
    best = result.evaluation["recommended"][0]["num_draft_tokens"]
    assert best < 12
    assert counts_on_the_lines(folder, log) == [[best], [best] * 2, [best] * 2]

    log.clear()
    speedup = read_json(ROOT / "tests" / "stored" / "speedup-v1.json")
    speedup |= {key: result.evaluation[key] for key in ("draft_digest", "target_digest")}
    for row in (*speedup["rows"], *speedup["recommended"]):
        row["num_draft_tokens"] *= 9
    _publish(api.load_config(settings), speedup, result.draft)
    assert counts_on_the_lines(folder, log) == [[9], [9, 9], [9, 9]]
    card, said = (result.draft / "README.md").read_text(), "A chain of 9 is measured to give 1.17x with 8 requests"
    assert all(said in text for text in (card, log.text, (folder / "report.html").read_text()))
    assert (export(*settings) / "README.md").read_text() == card


def test_if_lookup_wins_that_is_said_first_everywhere(tiny_run, tmp_path, log):
    target = predictable_target(tmp_path / "target")  # It soon repeats itself.
    prompts = write_lines(tmp_path / "prompts.jsonl", [{"prompt": "red"}, {"prompt": "sea"}])
    settings = [f"target.name={target}", f"data.eval={prompts}", "eval.max_new_tokens=64", "eval.every=null"]
    result = train(*tiny_run, *settings, *ON_A_GPU, "train.max_steps=1")
    assert result.evaluation["free"]["ngram"]["acceptance_length"] > 1.5 * result.evaluation["acceptance_length"]
    said = "N-gram lookup needs no training, and this draft doesn't beat it"
    for text in (log.text, (result.draft / "README.md").read_text(), (tmp_path / "run" / "report.html").read_text()):
        before, found, _ = html.unescape(text).partition(said)
        assert (found, "cceptance length" in before, "vllm serve" in before) == (said, False, False)
    assert "Serve it with" not in log.text


def test_the_targets_own_head_is_shown_beside_any_other_baseline(tiny_run, tiny_data, tmp_path, log):
    target = save_target_with_head(tmp_path / "target", "deepseek_v3")
    settings = [*tiny_run, f"target.name={target}", f"data.eval={tiny_data[1]}", "draft.taps=[1,2]"]
    first = train(*settings, "train.max_steps=1", "eval.every=null")
    other = shutil.copytree(first.draft, tmp_path / "other")
    second = api.evaluate(api.load_config([*settings, f"eval.baseline={other}"]))
    assert second["baseline"]["draft"] == "other"
    assert second["free"]["mtp"].items() <= first.evaluation["baseline"].items()
    assert log.text.count("The target's own MTP head, with no training: ") == 2


def test_the_estimate_is_for_the_planned_load_and_for_as_many_gpus_as_the_weights_need(evaluated_run):
    _, settings = evaluated_run
    small = "+plan.cards.small={memory_gib:0.00002,bandwidth_gb_s:1,bf16_tflops:1}"
    serving = api.evaluate(api.load_config([*settings, small, "plan.gpu=small", "plan.concurrency=20"]))["serving"]
    assert (serving["hardware"], serving["concurrency"]) == (f"{serving['devices']} x small", 20)
    assert serving["devices"] > 1
    assert {1, 8, 20, 32, 128} < {row["concurrency"] for row in serving["by_load"]}


@pytest.mark.parametrize(
    ("method", "changes", "given", "window", "has_flag"),
    [
        ("eagle3", {}, [], 128, True),
        ("dspark", {}, [], 128, True),
        ("eagle3", {}, ["draft.window=null"], None, False),
        ("eagle3", WINDOWS, [], None, False),
        ("eagle3", WINDOWS, ["draft.window=64"], 64, False),
    ],
)
def test_a_default_draft_takes_no_extra_kv_cache(tiny_data, tmp_path, log, method, changes, given, window, has_flag):
    target = save_target(tmp_path / "target", "qwen3", vocab_size=33_000, **changes)
    settings = [f"target.name={target}", f"data.train={tiny_data[0]}", f"draft={method}", "train.max_steps=1"]
    draft = train(*settings, *given, "data.held_out=0", "log.tensorboard=false", f"output_dir={tmp_path / 'run'}").draft
    card = (draft / "README.md").read_text()
    assert json.loads((draft / "config.json").read_text()).get("sliding_window") == window
    assert (FLAG in card, FLAG in log.text) == (has_flag, has_flag)
    assert ("sglang.launch_server" in card, "no launch line" in log.text) == (True, False)


@pytest.mark.parametrize(
    ("config", "is_full", "has_windows"),
    [
        *((AutoConfig.for_model(name), True, False) for name in ("llama", "qwen3", "deepseek_v3", "qwen3_vl")),
        *((AutoConfig.for_model(name), False, True) for name in ("mistral", "gpt_oss", "gemma3")),
        *((AutoConfig.for_model(name), False, False) for name in ("qwen3_next", "nemotron_h", "llama4", "jamba")),
        (PreTrainedConfig(linear_attn_config={"kda_layers": [1]}), False, False),
    ],
    ids=lambda value: getattr(value, "model_type", None),
)
def test_the_kinds_of_layer_that_decide_the_flag(config, is_full, has_windows):
    assert (has_only_full_attention(config), has_windows_and_no_recurrence(config)) == (is_full, has_windows)


def test_an_earlier_checkpoint_gets_the_flag_from_its_targets_name(tiny_run, tiny_target, tmp_path):
    train(*tiny_run, "draft.window=64", "train.max_steps=1")
    (path,) = tmp_path.glob("run/checkpoints/*/manifest.json")
    manifest = read_sealed(path)
    del manifest["served"]["has_only_full_attention"]
    write_sealed(path, manifest)
    for more in ([], [f"target.name={tiny_target}"]):
        assert (FLAG in (export(f"output_dir={tmp_path / 'run'}", *more) / "README.md").read_text()) == bool(more)


def test_the_card_counts_the_conversations_that_the_run_saw(tiny_run, tmp_path):
    settings = [*tiny_run, "train.global_batch_size=5", "train.epochs=null"]
    cards = [(train(*settings, f"train.max_steps={steps}").draft / "README.md").read_text() for steps in (2, 6)]
    assert "(10 of its 23 conversations, 2 steps)" in cards[0]
    assert "(23 conversations, 6 steps)" in cards[1]


def test_a_refresh_recommends_a_number_from_its_held_out_requests(tmp_path, log):
    site = Site(tmp_path / "site", predictable_target(tmp_path / "target"))
    site.log(1)
    site.refresh("train.max_steps=60", "eval.num_draft_tokens=20", *ON_A_GPU)
    best = int(re.search(r"A chain of (\d+) is estimated to give", log.text)[1])
    assert best < 20
    assert counts_on_the_lines(site.home / "versions" / "0001", log) == [[best], [best] * 2, [best] * 2]
