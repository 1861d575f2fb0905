"""The command that `serve` prints or becomes, and the home that it begins. None of this needs vLLM."""

import json
import os
import shlex
import signal
import subprocess

import pytest

from megatron_ext import api
from megatron_ext.errors import UserError
from megatron_ext.publishing.launch_lines import with_schedule
from megatron_ext.serving.card_line import draft_flags
from megatron_ext.serving.process import PLUGIN_FOLDER
from megatron_ext.stages import run
from tests.support.runs import ENVIRONMENT, command, train, wait_until

MIDDLEWARE = ["--middleware", "megatron_eagle_live.middleware.Middleware"]


@pytest.fixture
def printed(tmp_path, capsys):
    """A function that returns the variables and the arguments that a shell gives `vllm` from the dry run's line."""

    def printed(*overrides):
        capsys.readouterr()
        run("serve", api.load_config(["dry_run=true", f"output_dir={tmp_path / 'home'}", *overrides]))
        vllm = 'vllm() { printf "%s\\0" "$PYTHONPATH" "$MEGATRON_EAGLE_HOME" "$MEGATRON_EAGLE_SAMPLE" "$@"; }; '
        words = subprocess.check_output(["bash", "-c", vllm + capsys.readouterr().out], text=True).split("\0")
        return words[:3], words[3:-1]

    return printed


def program(folder, script):
    (path := folder / "python").write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o700)
    return f"engine.python={path}"


def test_with_no_draft_the_line_only_logs_and_binds_to_loopback(printed, tmp_path, log):
    home = tmp_path / "a $(home) `x`;"
    variables, words = printed("target.name=a/b", "target.revision=v1", f"output_dir='{home}'", "serve.sample=0.5")
    assert variables == [str(PLUGIN_FOLDER), str(home), "0.5"]
    assert words == ["serve", "a/b", "--revision", "v1", *MIDDLEWARE, "--host", "127.0.0.1"]
    assert "Restart it when a refresh has promoted one" in log.text
    assert not home.exists()


@pytest.mark.parametrize("args", [["--host", "::1"], ["--host=::1", "--api-key=k"], ["--uds=s", "--port=1"]])
def test_the_user_may_name_a_host_for_serve_alone(printed, args):
    settings = ["target.name=a/b", f"engine.args={args}", "engine.tensor_parallel=2"]
    assert printed(*settings)[1] == ["serve", "a/b", *MIDDLEWARE, "--tensor-parallel-size", "2", *args]
    with pytest.raises(UserError, match="which the recipes set themselves"):
        api.load_config(settings).check("refresh")


@pytest.mark.slow
def test_a_draft_begins_the_home_and_is_served_as_its_card_says(printed, tiny_run, tiny_target, tmp_path):
    draft = train(*tiny_run, "train.max_steps=1", "draft.window=64", "eval.num_draft_tokens=2").draft
    line = next(line for line in (draft / "README.md").read_text().splitlines() if "vllm serve" in line)
    *flags, speculation = shlex.split(with_schedule(line.strip(), [(1, 4, 2), (5, 64, 1)]))[3:]
    card = (draft / "README.md").read_text().replace(line, "    vllm serve a/b " + shlex.join([*flags, speculation]))
    (draft / "README.md").write_text(card)
    current, settings = tmp_path / "home" / "current", [f"target.name={tiny_target}", f"draft.path={draft}"]
    for given in (settings, settings, settings[:1]):
        words = printed(*given)[1]
        assert words[: 2 + len(flags)] == ["serve", str(tiny_target), *flags]
        assert json.loads(words[2 + len(flags)]) == json.loads(speculation) | {"model": str(current)}
        assert "megatron_eagle_live.worker.WorkerExtension" in words
    assert current.readlink().parts == ("versions", "0001", "draft")
    overridden = json.loads(printed(*settings, "eval.num_draft_tokens=5")[1][2 + len(flags)])
    assert overridden == {"method": "eagle3", "model": str(current), "num_speculative_tokens": 5}
    with pytest.raises(UserError, match="can only begin a home"):
        printed(settings[0], "draft.path=another/draft")
    with pytest.raises(UserError, match=f"folder of a training run, .* draft.path={draft}"):
        printed(settings[0], f"output_dir={draft.parent}")


def test_a_cards_own_target_is_left_out_and_its_reason_for_no_line_is_given(tmp_path):
    card = tmp_path / "README.md"
    card.write_text("    vllm serve a/b --revision v1 --trust-remote-code --speculative-config {} --hf-overrides {}")
    assert draft_flags(tmp_path) == [
        "--speculative-config",
        json.dumps({"model": str(tmp_path)}),
        "--hf-overrides",
        "{}",
    ]
    card.write_text("    # vLLM: not known to work.\n")
    with pytest.raises(UserError, match=r"vLLM can't serve .*: not known to work\."):
        draft_flags(tmp_path)


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("dry_run=false", "engine.python is not set"),
        ("engine.args=[--speculative_config.method,ngram]", "has --speculative-config"),
        ("engine.args=[--grpc]", "has --grpc"),
        ("serve.sample=1.5", "must be from 0 to 1"),
        ("serve.max_gb=0", "must be a number above 0"),
    ],
)
def test_bad_settings_are_named(printed, setting, cause):
    with pytest.raises(UserError, match=cause):
        printed("target.name=a/b", setting)


def test_a_refresh_with_no_logs_says_how_to_get_them(tiny_target, tmp_path):
    with pytest.raises(
        UserError, match=r"no records in .*/logs\. Start vLLM .* SGLang writes them with --log-requests"
    ):
        api.refresh(api.load_config([f"target.name={tiny_target}", f"output_dir={tmp_path}"]))


@pytest.mark.slow
@pytest.mark.parametrize("number", [None, signal.SIGTERM, signal.SIGUSR1])
def test_the_engine_gets_the_users_variables_and_the_signals_and_gives_the_status(tmp_path, number):
    python = program(tmp_path, f'echo "$VLLM_API_KEY $$" > seen; {"exec sleep 600" if number else "exit 7"}')
    environment, seen = ENVIRONMENT | {"VLLM_API_KEY": "key"}, tmp_path / "seen"
    with subprocess.Popen(command("serve", "target.name=a/b", python), cwd=tmp_path, env=environment) as process:
        wait_until(lambda: seen.exists() and seen.read_text())
        if number:
            os.kill(process.pid, number)
    assert (seen.read_text(), process.returncode) == (f"key {process.pid}\n", -number if number else 7)
