"""Runs the commands of the README and the manual, with a tiny model in place of the named one."""

import logging
import re
import shlex
import subprocess
import sys

import pytest
from megatron_ext.recipes import cli

from tests.support.runs import ENVIRONMENT, ROOT, train
from tests.support.server import KEY, faulty_server
from tests.support.targets import conversations, save_target, write_lines

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
TINY = ["eval.max_new_tokens=4", "generate.max_new_tokens=4", "precision=fp32", "parallel.device=cpu"]


def blocks(language):
    pages = [page for page in PAGES if page.name != "guide.md"]  # test_guide.py runs that one.
    return [block for page in pages for block in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)]


COMMANDS = [line for block in blocks("bash") for line in block.replace("\\\n", "").splitlines()]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("docs")
    target = save_target(folder / "Qwen" / "Qwen3-8B", "qwen3")
    (folder / "more").mkdir()
    (folder / "my_configs" / "experiment").mkdir(parents=True)
    (folder / "my_configs" / "experiment" / "mine.yaml").write_text("# @package _global_\ntrain: {seed: 1}\n")
    chats = write_lines(folder / "chats.jsonl", conversations(4))
    write_lines(folder / "more" / "a.jsonl", conversations(2, seed=1))
    (folder / "logs").mkdir()
    write_lines(folder / "logs" / "calls.jsonl", conversations(4))  # Too few to train on for the manual's hour.
    prompts = write_lines(folder / "prompts.jsonl", [{"prompt": "red"}, {"prompt": "sea"}])
    data = [f"target.name={target}", f"data.train={chats}", f"data.eval={prompts}"]
    train(*TINY, *data, f"output_dir={folder / 'outputs' / 'qwen'}", "eval.every=1")
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("line", COMMANDS, ids=lambda line: " ".join(line.split())[:70])
def test_a_documented_command(line, folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    for name in ("handlers", "level", "propagate"):  # A recipe sets the log up for its process.
        monkeypatch.setattr(
            logging.getLogger("megatron_ext"), name, {"handlers": [], "level": 0, "propagate": True}[name]
        )
    program, *words = shlex.split(line, comments=True)
    if program == "make":  # CI runs these itself, and test_wheel.py runs `make run`'s experiment and the installs.
        subprocess.run(["make", "--dry-run", *words], cwd=ROOT, check=True, capture_output=True)
    elif program == "torchrun":
        words = [word.replace("--nproc-per-node=8", "--nproc-per-node=2") for word in words]
        launcher = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1"]
        subprocess.run([*launcher, *words, *TINY], env=ENVIRONMENT | {"OPENAI_API_KEY": ""}, check=True, timeout=900)
    else:
        assert program in ("megatron-eagle", ".venv/bin/megatron-eagle")
        with faulty_server() as server:
            words = [server.setting if word.startswith("generate.server=") else word for word in words]
            monkeypatch.setattr(sys, "argv", [program, *words, *TINY, *["dry_run=true"] * (words[0] == "submit")])
            try:
                cli.main()
            except SystemExit as stop:
                assert stop.code == (3 if words[0] == "refresh" else 0)


@pytest.mark.slow
@pytest.mark.parametrize("code", blocks("python"), ids=lambda code: code.splitlines()[0])
def test_a_documented_script(code, folder, monkeypatch, capsys):
    monkeypatch.chdir(folder)
    exec(code, {})
    assert len(capsys.readouterr().out.splitlines()) == code.count("print(")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        titles = re.findall(r"^#+ (.*)", (page.parent / (path or page.name)).read_text(), re.MULTILINE)
        assert not heading or heading in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
