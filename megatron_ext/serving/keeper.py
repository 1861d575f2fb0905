"""Runs a command for as long as this script's standard input stays open: keeper.py SCRATCH COMMAND...

The kernel closes that pipe however the recipe ends, even by SIGKILL, so no engine outlives it and holds on to a GPU.
The folder SCRATCH is removed then too. This script imports nothing of the package.
"""

import contextlib
import os
import select
import shutil
import signal
import subprocess
import sys

_GRACE_S = 15


def main(scratch: str, *command: str) -> int:
    for number in (signal.SIGTERM, signal.SIGINT):  # Slurm signals every process of a job.
        signal.signal(number, lambda *_: None)
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # The engine inherits this, and so outlasts a warning.
    engine = subprocess.Popen(command, stdin=subprocess.DEVNULL, process_group=0)
    while engine.poll() is None and not select.select([sys.stdin], [], [], 0.2)[0]:
        pass
    with contextlib.suppress(ProcessLookupError):
        os.killpg(engine.pid, signal.SIGTERM)
        with contextlib.suppress(subprocess.TimeoutExpired):
            engine.wait(_GRACE_S)
        os.killpg(engine.pid, signal.SIGKILL)  # Its workers too.
    shutil.rmtree(scratch)
    return engine.wait()


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
