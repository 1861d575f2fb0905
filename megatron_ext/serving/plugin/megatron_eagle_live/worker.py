"""The entry point for `--worker-extension-cls`: the calls by which the follower replaces a worker's draft."""

import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any

from .drafts import Draft, Form, read_draft
from .errors import Refusal
from .reloading import ServedDraft

logger = logging.getLogger("vllm.megatron_eagle")


class WorkerExtension:
    """vLLM makes this a base class of its worker."""

    def megatron_eagle_swap(self, step: str, *arguments: str) -> dict[str, Any]:
        """Runs a method of `_Swapper`, and returns its `result`, or a refusal's `reason` and `remedy`.

        It never raises. vLLM would stop reading the other workers' replies, and take them for those of its next step.
        """
        swapper = vars(self).setdefault("_megatron_eagle_swapper", _Swapper(self))
        method: Callable[..., Any] = getattr(swapper, step)
        try:
            return {"result": method(*arguments)}
        except Refusal as refusal:
            return {"reason": refusal.reason, "remedy": refusal.remedy}
        except Exception as error:
            logger.exception("The draft's swap failed in its step %s.", step)
            return {"reason": f"a worker failed ({type(error).__name__}: {error})", "remedy": "restart"}


class _Swapper:
    """One worker's side of a swap. The follower calls `read`, `digest` until it has one, `load`, and `forget`."""

    def __init__(self, worker: Any) -> None:
        self._worker = worker
        self._form: Form | None = None
        """The served draft's form. It is None until the first load, which is the rehearsal."""
        self._reading: Future[Draft] | None = None

    @cached_property
    def _served(self) -> ServedDraft:
        return ServedDraft(self._worker)

    def read(self, folder: str) -> None:
        """Starts to read and check a draft in a thread, so that a slow disk delays no request."""
        reader = ThreadPoolExecutor(1, "megatron-eagle-draft")
        self._reading = reader.submit(read_draft, Path(folder), self._served.slot, self._form)
        reader.shutdown(wait=False)

    def digest(self) -> str | None:
        """Returns the digest of the checked draft, or None while it is being read."""
        assert self._reading
        return self._reading.result().digest if self._reading.done() else None

    def load(self) -> None:
        assert self._reading
        draft = self._reading.result()
        self._served.load(draft.tensors, is_rehearsal=self._form is None)
        self._form = self._form or draft.form

    def forget(self) -> None:
        self._reading = None
