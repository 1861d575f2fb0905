"""Runs a command for as long as this script's standard input stays open: keeper.py SCRATCH CORES COMMAND...

The kernel closes that pipe however the recipe ends, even by SIGKILL, so no engine outlives the recipe and keeps a GPU.
This script exits only after the command's workers have exited and freed their memory. It then removes the folder
SCRATCH. It imports nothing from the package.
"""

import contextlib
import ctypes
import os
import select
import shutil
import signal
import subprocess
import sys

_GRACE_S = 15
_PR_SET_CHILD_SUBREAPER = 36


def main(scratch: str, cores: str, *command: str) -> int:
    for number in (signal.SIGTERM, signal.SIGINT):  # Slurm signals every process of a job.
        signal.signal(number, lambda *_: None)
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # The engine inherits this, and so survives Slurm's warning signal.
    os.sched_setaffinity(0, map(int, cores.split(",")))
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # This lets us wait for orphaned workers.
    engine = subprocess.Popen(command, stdin=subprocess.DEVNULL, process_group=0)
    while engine.poll() is None and not select.select([sys.stdin], [], [], 0.2)[0]:
        pass
    with contextlib.suppress(ProcessLookupError):
        os.killpg(engine.pid, signal.SIGTERM)
        with contextlib.suppress(subprocess.TimeoutExpired):
            engine.wait(_GRACE_S)
        os.killpg(engine.pid, signal.SIGKILL)  # This kills the engine's workers too.
    status = engine.wait()
    with contextlib.suppress(ChildProcessError):  # This is raised once the whole process group has ended.
        while True:
            os.waitpid(-engine.pid, 0)
    shutil.rmtree(scratch)
    return status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
