"""The recipes on records with images, through transformers."""

import json
import shlex
import subprocess
import sys

import pytest

from benchmarks import images as benchmark
from megatron_ext import api
from megatron_ext.features.source import read
from megatron_ext.run.corpus import tokenised
from megatron_ext.run.features import filled_cache
from megatron_ext.run.resolve import provisional_spec
from megatron_ext.run.session import open_session
from tests.support.drafts import relative_error
from tests.support.ranks import ENVIRONMENT, ROOT, on_ranks
from tests.support.runs import column, draft_difference, evaluate, export, train, train_on_rank
from tests.support.targets import conversations, write_lines
from tests.support.vision import answering, asking, picture, save_vision_target, varied_chats

pytestmark = pytest.mark.slow

SHORT = ["generate.max_new_tokens=6", "eval.max_new_tokens=6", "precision=fp32", "train.global_batch_size=4"]
SHORT += ["target.dtype=float32"]


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return save_vision_target(tmp_path_factory.mktemp("qwen"), "qwen3_vl")


@pytest.fixture
def data(tmp_path):
    """Two records that differ only in their image's file, and then others with and without images."""
    for seed in (1, 2):
        (tmp_path / f"{seed}.png").write_bytes(picture(seed))
    twins = [{"prompt": "what is it?", "response": "a fish", "image": f"{seed}.png"} for seed in (1, 2)]
    others = [{"messages": [*chat, answering("a fish")]} for chat in varied_chats()[3:]]
    return write_lines(tmp_path / "data.jsonl", [*twins, *others, *conversations(3)])


@pytest.fixture
def settings(plain_run, target, data):
    return [*plain_run, *SHORT, f"target.name={target}", f"data.train={data}"]


def states_of(settings, rows):
    """From the cache, and from the target itself."""
    with open_session(api.load_config(settings)) as session:
        corpus, spec, device = tokenised(session), provisional_spec(session), session.world.device
        sources = filled_cache(session, corpus, spec), session.backend.reader.features(corpus, spec.taps, True)
        return [
            [read(source, corpus, [row], device).target_states.aux_hidden_states for row in rows] for source in sources
        ]


def test_records_that_differ_only_in_their_image_have_other_states_from_the_cache_too(settings, tmp_path):
    cached, live = states_of(settings, [0, 1])
    assert relative_error(cached[0][-1], cached[1][-1]) > 0.01
    assert max(map(relative_error, cached, live)) < 1e-5
    (tmp_path / "1.png").write_bytes(picture(2))
    (changed,), _ = states_of(settings, [0])
    assert relative_error(changed, cached[1]) < 1e-5


def test_captured_states_are_each_images_own(settings, data, log):
    settings += ["data.train=null", "features.cache=always", "generate.max_new_tokens=1"]
    twins = write_lines(data.with_name("twins.jsonl"), [{"messages": [asking(picture(n), "so?")]} for n in range(12)])
    settings += [f"generate.prompts={twins}"]
    answers = [json.loads(line)["messages"][-1]["token_ids"] for line in api.generate(api.load_config(settings)).open()]
    assert len({tuple(answer) for answer in answers}) < len(answers)  # So some rows have the same tokens.
    cached, live = states_of(settings, range(12))
    assert "Generation captured them all" in log.text
    assert max(map(relative_error, cached, live)) < 1e-4


@pytest.mark.parametrize(("family", "draft"), [("gemma4", "eagle3"), ("qwen3_5", "dflash"), ("idefics3", "dspark")])
def test_from_prompts_to_a_report(family, draft, settings, data, tmp_path, log):
    chats = [[asking(picture(1), "what is it?")], [asking(picture(9), "what is it?")], [asking("no image")]]
    unseen = write_lines(tmp_path / "unseen.jsonl", [{"messages": chat} for chat in chats])
    settings += [f"target.name={save_vision_target(tmp_path / 'target', family)}", f"draft={draft}"]
    settings += ["data.train=null", f"generate.prompts={data}", f"data.eval={unseen}", "train.max_steps=2"]
    assert "image tokens>" in api.prepare_data(api.load_config(settings)).read_text()
    evaluation = train(*settings, "eval.every=2", "draft.layers=1").evaluation
    assert evaluation["seen_left_out"] == 1
    parts = evaluation["by_images"]
    assert {name: part["prompts"] for name, part in parts.items()} == {"with images": 1, "without images": 1}
    assert sum(part["rounds"] for part in parts.values()) == evaluation["rounds"]
    assert "with images: " in log.text
    for page in ("report.html", "draft/README.md"):
        assert "without images" in (tmp_path / "run" / page).read_text()


def test_held_out_conversations_are_evaluated_with_their_images(settings, tmp_path):
    records = [{"messages": [asking(picture(seed), "what?"), answering("a fish")]} for seed in range(12)]
    settings += [f"data.train={write_lines(tmp_path / 'many.jsonl', records)}", "data.held_out=0.4"]
    evaluation = train(*settings, "train.max_steps=1").evaluation
    assert evaluation["repeats_left_out"] == evaluation["seen_left_out"] == 0
    assert list(evaluation["by_images"]) == ["with images"]
    assert evaluate(*settings)["by_images"] == evaluation["by_images"]


def test_the_launch_line_gives_vllm_the_processors_arguments(settings, tmp_path):
    train(*settings, "+data.processor_args.size={shortest_edge:256,longest_edge:1024}", "train.max_steps=1")
    card = (export(f"output_dir={tmp_path / 'run'}") / "README.md").read_text()
    *_, flag, value = shlex.split(next(line for line in card.splitlines() if "vllm serve" in line))
    assert (flag, json.loads(value)) == (
        "--mm-processor-kwargs",
        {"size": {"shortest_edge": 256, "longest_edge": 1024}},
    )
    assert "Only vLLM's line has that" in card


def test_a_resume_refuses_a_changed_image(settings, tmp_path):
    settings += ["train.max_steps=2"]
    train(*settings, "train.exit_after_steps=1")
    (tmp_path / "1.png").write_bytes(picture(3))
    with pytest.raises(api.UserError, match="from another run"):
        train(*settings)
    (tmp_path / "1.png").write_bytes(picture(1))
    train(*settings)
    assert column(tmp_path / "run", "step") == [1, 2]


def test_generation_refuses_a_changed_image(settings, data, tmp_path):
    config = api.load_config([*settings, "data.train=null", f"generate.prompts={data}"])
    api.generate(config)
    (tmp_path / "1.png").write_bytes(picture(3))
    with pytest.raises(api.UserError, match=r"the prompts .*generate\.output"):
        api.generate(config)


def test_two_ranks_give_one_ranks_draft(settings, tmp_path):
    settings += ["train.max_steps=2", "features.cache=never", "train.micro_batch_tokens=4096"]
    train(*settings)
    on_ranks(2, train_on_rank, [*settings, f"output_dir={tmp_path / 'two'}"])
    assert draft_difference(tmp_path / "two", tmp_path / "run") < 1e-4


_WITHOUT_THE_EXTRA = """
import sys
sys.modules["torchvision"] = None
from megatron_ext import api
*settings, with_images = sys.argv[1:]
print(api.train(api.load_config(settings)).draft)
try:
    api.prepare_data(api.load_config([*settings, with_images, "output_dir=" + with_images.partition("=")[2] + ".run"]))
except api.UserError as error:
    print(error)
"""


def test_text_needs_no_extra_and_images_name_it(settings, data, tiny_data):
    words = [*settings, f"data.train={tiny_data[0]}", "train.max_steps=1", f"data.train={data}"]
    command = [sys.executable, "-c", _WITHOUT_THE_EXTRA, *words]
    done = subprocess.run(command, env=ENVIRONMENT, cwd=ROOT, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    assert "/draft\n" in done.stdout
    assert "pip install '.[images]'" in done.stdout


def test_the_benchmark(target, tmp_path, monkeypatch, capsys, log):
    sizes = ["--images=3", "--unseen=3", "--texts=bundled:train", f"--folder={tmp_path}"]
    tiny = [f"target.name={target}", *SHORT, "train.max_steps=1", "draft.attention_init=random", "parallel.device=cpu"]
    monkeypatch.setattr(sys, "argv", ["images", *sizes, *tiny])
    benchmark.main()
    assert "paired difference, all: " in capsys.readouterr().out
