"""The command line, log format and exit status that all recipes share."""

import argparse
import atexit
import gc
import logging
import os
import signal
import sys
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NoReturn

from megatron_ext.recipes.key_help import WIDTH, describe_keys
from megatron_ext.recipes.overrides import load_config

from megatron_ext.errors import Interrupted, UserError, one_line, printable, require
from megatron_ext.slurm.script import REQUEUE_FILE
from megatron_ext.stages import run
from megatron_ext.training.preemption import TERMINATED, StopRequest

logger = logging.getLogger("megatron_ext")

_UNFINISHED = os.EX_TEMPFAIL
_STATUS_BY_OUTCOME = {"kept": 3, "fallen": 3, "paused": _UNFINISHED}


def launch(name: str, description: str | None, stage: str | None = None) -> None:
    """Runs `stage`, which defaults to the recipe's `name`. torch is imported only after the config is validated."""
    atexit.register(gc.freeze)  # Otherwise the garbage collector spends seconds on imported objects at exit.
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
        if name in ("refresh", "monitor") and result["outcome"] in _STATUS_BY_OUTCOME:
            sys.exit(_STATUS_BY_OUTCOME[result["outcome"]])


def parse_arguments(name: str, description: str | None) -> argparse.Namespace:
    parser = _Parser(
        prog=f"megatron-eagle {name}",
        usage="%(prog)s [options] [key=value ...]",
        description=textwrap.fill(description or "", WIDTH),
        epilog=describe_keys(name),
        formatter_class=partial(argparse.RawDescriptionHelpFormatter, max_help_position=32, width=WIDTH),
    )
    parser.add_argument("overrides", nargs="*", help=argparse.SUPPRESS)
    parser.add_argument("--config-dir", "-cd", metavar="DIR", help="a folder of your own groups, such as experiment/")
    parser.add_argument("--cfg", "-c", choices=["job"], help="print every key with its value, and stop")
    sweep = "submit a job for each value in key=a,b" if name == "submit" else argparse.SUPPRESS
    parser.add_argument("--multirun", "-m", action="store_true", help=sweep)
    return parser.parse_intermixed_args()


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(message))


@contextmanager
def logged_exit(unfinished: int = 0) -> Iterator[None]:
    """Sets up logging, and turns errors and stop requests into a message and an exit status.

    `unfinished` is the exit status after a requested stop, if no job script will requeue the job.
    """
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
        if str(reason) == TERMINATED:  # This is scancel, or a preemption that Slurm requeues by itself.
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
