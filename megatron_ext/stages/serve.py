"""Replaces this process with the user's vLLM, which serves the target and the home's draft with our plugin."""

import logging
import os
import shlex
import signal
import sys
from pathlib import Path

from megatron_ext.config import Config
from megatron_ext.errors import Interrupted, require
from megatron_ext.refresh.home import Home
from megatron_ext.refresh.ledger import Ledger
from megatron_ext.refresh.steps import require_same_start
from megatron_ext.run.folder import RunFolder
from megatron_ext.serving.card_line import draft_flags
from megatron_ext.serving.config import has_flag
from megatron_ext.serving.plugin.megatron_eagle_live.settings import Settings
from megatron_ext.serving.process import PLUGIN_FOLDER, serving_command
from megatron_ext.settings.overriding import overridden
from megatron_ext.training.preemption import StopRequest

logger = logging.getLogger(__name__)

_LOGGING = ["--middleware", "megatron_eagle_live.middleware.Middleware"]
_FOLLOWING = ["--worker-extension-cls", "megatron_eagle_live.worker.WorkerExtension"]


def serve(config: Config, stop: StopRequest | None = None) -> None:
    """Prints the command in a dry run, and otherwise never returns. So vLLM gets the signals, and gives the status."""
    home = Home(config.folder.absolute())
    settings = Settings(home.path, config.serve.sample, config.serve.max_gb)
    _require_servable(config, home)
    # This is taken before a draft is adopted, since loading our libraries sets variables of their own.
    command, environment = ([], {}) if config.dry_run else serving_command(config.engine)
    if config.draft.path:
        _begin_home(config, home, stop)
    flags = [*_target_flags(config), *_draft_flags(config, home), *_LOGGING, *_engine_flags(config)]
    if config.dry_run:
        variables = {"PYTHONPATH": str(PLUGIN_FOLDER), **settings.as_environment()}
        assignments = [f"{name}={shlex.quote(value)}" for name, value in variables.items()]
        print(*assignments, shlex.join(["vllm", "serve", *flags]))
        return
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if stop and (reason := stop.reason()):  # It came before vLLM could hear it.
        raise Interrupted(reason)
    sys.stdout.flush()
    os.execve(command[0], [*command, *flags], environment | settings.as_environment())


def _require_servable(config: Config, home: Home) -> None:
    run, target = RunFolder(home.path), Path(str(config.target.name)).expanduser()
    require(
        not (run.checkpoints.exists() or run.draft.exists()),
        f"output_dir={home.path} is the folder of a training run, and serve needs a home. Give draft.path={run.draft}, "
        "and a new output_dir.",
    )
    require(
        (target / "config.json").exists() or not (target / "adapter_config.json").exists(),
        f"{target} is a LoRA adapter, and a draft reads one model's states. Merge it into its base, and serve that.",
    )
    require(
        os.environ.get("VLLM_USE_RUST_FRONTEND", "0") == "0",
        "VLLM_USE_RUST_FRONTEND is set, and that front end runs no middleware, so nothing would be logged. Unset it.",
    )


def _begin_home(config: Config, home: Home, stop: StopRequest | None) -> None:
    """Makes `draft.path` the first version. If there is one, it takes no lock, since a refresh may be running."""
    if home.ledger.exists() and (ledger := Ledger.read(home.ledger)).versions:
        require_same_start(config, home, ledger)
        return
    from megatron_ext.refresh.adoption import adopt_start  # Only this needs torch.
    from megatron_ext.run.session import open_session

    with open_session(overridden(config, {"parallel.device": "cpu"}), stop) as session:
        session.lock(home.lock)
        ledger, _ = home.open()
        if not ledger.versions:
            adopt_start(session, home, ledger)
            logger.info("Copied %s into %s, as version 1.", config.draft.path, home.path)


def _target_flags(config: Config) -> list[str]:
    target = config.target
    folder = Path(str(target.name)).expanduser()
    if folder.is_dir():
        flags = [str(folder.absolute())]
    else:
        flags = [str(target.name), *(["--revision", target.revision] if target.revision else [])]
    return [*flags, *(["--trust-remote-code"] if target.trust_remote_code else [])]


def _draft_flags(config: Config, home: Home) -> list[str]:
    if home.current.exists():
        return [*draft_flags(home.current, config.eval.num_draft_tokens), *_FOLLOWING]
    lack = "only a draft for an earlier target" if home.withdrawn.is_symlink() else "no draft yet"
    logger.info("%s has %s, so this server only logs. Restart it when a refresh has promoted one.", home.path, lack)
    return []


def _engine_flags(config: Config) -> list[str]:
    engine = config.engine
    host = [] if has_flag(engine.args, "--host", "--uds") else ["--host", "127.0.0.1"]
    parallel = ["--tensor-parallel-size", str(engine.tensor_parallel)] if engine.tensor_parallel > 1 else []
    return [*host, *parallel, *engine.args]
