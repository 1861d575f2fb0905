"""Asks vLLM servers for answers and hidden states. The states arrive as files on a shared filesystem."""

import fcntl
import itertools
import logging
import threading
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from megatron_ext.errors import UserError, one_line, require
from megatron_ext.serving.http import RequestFailed, Server
from megatron_ext.serving.prompts import EnginePrompt

logger = logging.getLogger(__name__)

IN_FLIGHT = 16
"""The most requests that one rank has in flight. Each has one file, which is unlinked once it is mapped."""
_ATTEMPTS = 3


@dataclass(frozen=True)
class Completion:
    """A server's answer to one prompt, with the hidden states."""

    answer: list[int]
    states: Tensor
    """[tokens, layers, hidden]: the states of the prompt and of all but the answer's last token, memory-mapped."""


class _Failed(Exception):
    """This attempt failed, but a retry may succeed."""


class StatesClient:
    """A client of servers that return `layers` hidden states of `hidden_size` for each token. Close it after use."""

    def __init__(
        self,
        urls: Sequence[str],
        layers: int,
        hidden_size: int,
        timeout_s: float,
        advice: str,
        key_env: str | None = None,
    ) -> None:
        """`timeout_s` limits one attempt. `advice` is appended to each error message."""
        self._urls = [_root(url) for url in urls]
        self._shape, self._timeout_s, self.advice = (layers, hidden_size), timeout_s, advice
        self._servers = {url: Server(url, timeout_s, key_env, "features") for url in self._urls}
        self._pool, self._turns = ThreadPoolExecutor(IN_FLIGHT), itertools.count()
        self._name, self._folders = f"megatron-eagle-{uuid.uuid4().hex}", set[Path]()
        self._lock = threading.Lock()

    def read(self, conversations: Sequence[EnginePrompt]) -> Iterator[Tensor]:
        """Yields each conversation's hidden states, [tokens, layers, hidden], in order and as soon as they arrive."""
        settings = itertools.repeat({"max_tokens": 1, "temperature": 0})
        return (completion.states for completion in self._pool.map(self._complete, conversations, settings))

    def complete(self, prompts: Sequence[EnginePrompt], settings: Sequence[Mapping[str, Any]]) -> list[Completion]:
        """Completes each prompt. `settings` holds the extra fields of each prompt's request."""
        return list(self._pool.map(self._complete, prompts, settings))

    def complete_at(self, url: str, prompt: list[int], settings: Mapping[str, Any]) -> Completion:
        """Completes a prompt on one given server, with no retry."""
        try:
            return self._ask(_root(url), EnginePrompt(prompt), settings)
        except _Failed as failure:
            raise UserError(f"{url} gave no hidden states: {failure}. {self.advice}") from failure

    def close(self) -> None:
        """Closes the connections, and removes the files of any abandoned requests."""
        self._pool.shutdown(cancel_futures=True)
        for server in self._servers.values():
            server.close()
        for folder in self._folders:
            for path in folder.glob(f"*{self._name}*"):
                path.unlink(missing_ok=True)

    def _complete(self, prompt: EnginePrompt, settings: Mapping[str, Any]) -> Completion:
        """Sends the prompt to the servers in turn. A server that fails is dropped, unless it is the last one."""
        attempts = 0
        while True:
            urls = self._urls
            url = urls[next(self._turns) % len(urls)]
            try:
                return self._ask(url, prompt, settings)
            except _Failed as failure:
                if not self._leave_out(url, failure):
                    if (attempts := attempts + 1) == _ATTEMPTS:
                        raise UserError(f"{url} gave no hidden states: {failure}. {self.advice}") from failure
                    time.sleep(attempts)

    def _leave_out(self, url: str, failure: _Failed) -> bool:
        with self._lock:
            others = [other for other in self._urls if other != url]
            if others and others != self._urls:
                logger.warning("%s gave no hidden states: %s. The other servers take over.", url, failure)
                self._urls = others
            return bool(others)

    def _ask(self, url: str, prompt: EnginePrompt, settings: Mapping[str, Any]) -> Completion:
        deadline, name = time.monotonic() + self._timeout_s, f"{self._name}-{uuid.uuid4().hex[:12]}"
        endpoint, body = prompt.request(settings)
        body |= {"request_id": name, "kv_transfer_params": {"include_output_tokens": True}}
        try:
            reply = self._servers[url].post(endpoint, body)
            answer = list(reply["choices"][0]["token_ids"])
            path = Path(reply["kv_transfer_params"]["hidden_states_path"])
        except RequestFailed as failure:
            if failure.is_worth_retrying:
                raise _Failed(str(failure)) from failure
            raise UserError(f"{url} refused {len(prompt.tokens)} tokens: {failure}. {self.advice}") from failure
        except (LookupError, TypeError) as error:
            raise UserError(f"{url} answers without token ids or hidden states. {self.advice}") from error
        # We are about to delete the file, so it must belong to this request.
        named = self._servers[url].without_key(str(path))
        require(name in path.name, f"{url} names {named}, which is not this request's file. {self.advice}")
        self._folders.add(path.parent)
        try:
            stored = _take_file(path, deadline)
        except FileNotFoundError as error:
            raise UserError(f"{url} writes to {path.parent}, which this node doesn't share. {self.advice}") from error
        prompt.require_read(reply, url)
        states, tokens = stored.get("hidden_states"), stored.get("token_ids")
        if (
            states is None
            or tokens is None
            or tokens.tolist() != prompt.tokens + answer[:-1]
            or len(states) != len(tokens)
        ):
            raise UserError(f"{url} returned hidden states for different tokens than it was sent. {self.advice}")
        require(
            states.shape[1:] == self._shape,
            f"{url} gives {' x '.join(map(str, states.shape[1:]))} values a token, and the draft needs "
            f"{self._shape[0]} hidden states of width {self._shape[1]}. {self.advice}",
        )
        return Completion(answer, states)


def _root(url: str) -> str:
    return url.rstrip("/").removesuffix("/v1")


def _take_file(path: Path, deadline: float) -> dict[str, Tensor]:
    """Memory-maps a hidden-state file, and unlinks it.

    The server holds a lock on a second file until this one is written.
    """
    lock = path.with_name(f"{path.name}.lock")
    try:
        with lock.open() as held:
            while not (_is_free(held.fileno()) and path.exists()):
                if time.monotonic() > deadline:
                    raise _Failed(f"it never finished writing {path}")
                time.sleep(0.005)
            return load_file(path)
    except SafetensorError as error:
        raise _Failed(f"{path} is damaged ({one_line(error)})") from error
    finally:
        path.unlink(missing_ok=True)
        lock.unlink(missing_ok=True)


def _is_free(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
