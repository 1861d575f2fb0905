"""Replaces this process with the user's vLLM, which serves the target and the home's draft with our plugin."""

import json
import logging
import os
import shlex
import signal
import sys
from pathlib import Path

from megatron_ext.config import Config
from megatron_ext.errors import require
from megatron_ext.refresh.home import Home
from megatron_ext.serving.config import has_flag
from megatron_ext.serving.plugin.megatron_eagle_live.settings import Settings
from megatron_ext.serving.process import PLUGIN_FOLDER, serving_command

logger = logging.getLogger(__name__)

_LOGGING = ["--middleware", "megatron_eagle_live.middleware.Middleware"]
_FOLLOWING = ["--worker-extension-cls", "megatron_eagle_live.worker.WorkerExtension"]


def serve(config: Config) -> None:
    """Prints the command in a dry run, and otherwise never returns. So vLLM gets the signals, and gives the status."""
    home = Home(config.folder.absolute())
    settings = Settings(home.path, config.serve.sample, config.serve.max_gb)
    flags = [*_target_flags(config), *_draft_flags(config, home), *_LOGGING, *_engine_flags(config)]
    if config.dry_run:
        variables = {"PYTHONPATH": str(PLUGIN_FOLDER), **settings.as_environment()}
        assignments = [f"{name}={shlex.quote(value)}" for name, value in variables.items()]
        print(*assignments, shlex.join(["vllm", "serve", *flags]))
        return
    command, environment = serving_command(config.engine, flags)
    for number in (signal.SIGUSR1, signal.SIGTERM):  # A signal that is ignored here would stay so in vLLM.
        signal.signal(number, signal.SIG_DFL)
    sys.stdout.flush()
    os.execve(command[0], command, environment | settings.as_environment())


def _target_flags(config: Config) -> list[str]:
    target = config.target
    folder = Path(str(target.name)).expanduser()
    if folder.is_dir():
        flags = [str(folder.absolute())]
    else:
        flags = [str(target.name), *(["--revision", target.revision] if target.revision else [])]
    return [*flags, *(["--trust-remote-code"] if target.trust_remote_code else [])]


def _draft_flags(config: Config, home: Home) -> list[str]:
    """Returns the flags of the launch line on the draft's card, which has the recommended number of draft tokens."""
    if not home.current.exists():
        logger.info("%s has no draft yet, so this server only logs. Restart it after the first promotion.", home.path)
        return []
    lines = [line.strip() for line in (home.current / "README.md").read_text(encoding="utf-8").splitlines()]
    line = next((line for line in lines if line.startswith("vllm serve ")), None)
    require(line, f"The card of {home.current} has no line for vLLM.")
    flags = shlex.split(str(line))[3:]
    place = flags.index("--speculative-config") + 1
    flags[place] = json.dumps(json.loads(flags[place]) | {"model": str(home.current)})
    return [*flags, *_FOLLOWING]


def _engine_flags(config: Config) -> list[str]:
    engine = config.engine
    host = [] if has_flag(engine.args, "--host", "--uds") else ["--host", "127.0.0.1"]
    parallel = ["--tensor-parallel-size", str(engine.tensor_parallel)] if engine.tensor_parallel > 1 else []
    return [*host, *parallel, *engine.args]
