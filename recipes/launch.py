"""What all recipes share: the command line, the log's form, and the exit status."""

import argparse
import atexit
import gc
import json
import logging
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

from megatron_ext.recipes.overrides import CONF, load_config, settings

from megatron_ext.config import DEVICE_KEYS, RULED_KEYS
from megatron_ext.errors import Interrupted, UserError, one_line, printable, require
from megatron_ext.slurm.script import REQUEUE_FILE
from megatron_ext.stages import run
from megatron_ext.training.preemption import TERMINATED, StopRequest

logger = logging.getLogger("megatron_ext")

_UNFINISHED = os.EX_TEMPFAIL
_NOT_PROMOTED = {"kept": 3, "paused": _UNFINISHED}


def launch(name: str, description: str | None, stage: str | None = None) -> None:
    """Runs the `stage`, or that of the recipe's `name`. torch is imported only once the config is known to be good."""
    atexit.register(gc.freeze)  # Or the exit takes seconds to walk all that was imported.
    # A signal during the exit must not change the status. srun sends SIGTERM once another rank has exited with 3.
    for number in (signal.SIGUSR1, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    with logged_exit(_UNFINISHED if name == "refresh" else 0), StopRequest().listening() as stop:
        arguments = parse_arguments(name, description)
        require(not arguments.multirun, "A sweep runs through Slurm. Use the submit recipe with --multirun.")
        config = load_config(arguments.overrides, arguments.config_dir)
        if arguments.cfg:
            print(config.as_yaml(), end="")
            return
        result = run(stage or name, config, stop)
        if name == "refresh" and result["outcome"] in _NOT_PROMOTED:
            sys.exit(_NOT_PROMOTED[result["outcome"]])


def parse_arguments(name: str, description: str | None) -> argparse.Namespace:
    groups = [f"  {path.name}={'|'.join(sorted(file.stem for file in path.glob('*.yaml')))}" for path in _groups()]
    ruled = (*RULED_KEYS, *DEVICE_KEYS)
    keys = [f"  {key}={'(by rule)' if key in ruled else json.dumps(value)}" for key, value in settings()]
    parser = _Parser(
        prog=f"megatron-eagle {name}",
        description=description,
        epilog="\n".join(["groups:", *groups, "", "keys and defaults (see docs/configuration.md):", *keys]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="Hydra overrides")
    parser.add_argument("--config-dir", "-cd", help="a folder of your own config groups, such as experiment/")
    parser.add_argument("--cfg", "-c", choices=["job"], help="print the composed config and stop")
    parser.add_argument("--multirun", "-m", action="store_true", help="submit a job for each value in key=a,b")
    return parser.parse_intermixed_args()


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(message))


def _groups() -> list[Path]:
    return sorted({file.parent for file in CONF.glob("*/*.yaml")})


@contextmanager
def logged_exit(unfinished: int = 0) -> Iterator[None]:
    """`unfinished` is the status after a stop that no job script will follow with a requeue."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Format("%(asctime)s %(message)s", "%H:%M:%S"))
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield
    except (UserError, OSError) as error:
        sys.exit(f"error: {one_line(error)}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except Interrupted as reason:
        logger.info("Stopped for %s. The same command resumes.", reason)
        if str(reason) == TERMINATED:  # scancel, or a preemption that Slurm requeues by itself.
            sys.exit(128 + signal.SIGTERM)
        if REQUEUE_FILE in os.environ:
            Path(os.environ[REQUEUE_FILE]).touch()
        elif unfinished:
            sys.exit(unfinished)


class _Format(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        if record.levelno >= logging.WARNING:
            record.message = f"{record.levelname.lower()}: {record.message}"
        return printable(super().formatMessage(record), keep="\n\t")
