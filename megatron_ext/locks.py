"""Keeps two runs from writing the same files."""

import errno
import fcntl
import logging
import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from megatron_ext.errors import UserError

logger = logging.getLogger(__name__)


@contextmanager
def locked(path: Path, wait: Callable[[], None] | None = None) -> Iterator[None]:
    """Holds a lock on `path`. If another process has it, this raises, or with `wait`, calls that until it is free.

    A POSIX record lock works across nodes, is not inherited by forked workers, and is released even if the process is
    killed.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+") as file:
        while not _take(file.fileno(), path):
            if wait is None:
                file.seek(0)
                raise UserError(
                    f"Another run is live in {path.parent} ({file.read()}). Stop it, or use another folder."
                )
            wait()
            time.sleep(1)
        file.truncate(0)
        file.write(f"process {os.getpid()} on {socket.gethostname()}")
        file.flush()
        yield


def _take(descriptor: int, path: Path) -> bool:
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EAGAIN, errno.EACCES):
            return False
        logger.warning("%s can't be locked (%s), so a second run there would go unnoticed.", path, error)
    return True
