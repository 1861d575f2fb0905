"""The entry point for `--middleware`. Each API server has one, which adds no route."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from prometheus_client import Counter

from .call_log import LOSSES, CallLog
from .follower import follow
from .request_path import require_known_request_path
from .settings import Settings
from .tap import Tap

logger = logging.getLogger("vllm.megatron_eagle")

# vLLM imports this module as it builds its app. An error here stops the server, and a later one would not.
SETTINGS = Settings.from_environment()
require_known_request_path()
_CALLS = Counter("megatron_eagle:calls", "Calls that the draft's log took or lost, by outcome.", ["outcome"])


class Middleware:
    """An ASGI middleware that runs the plugin for as long as the server lives, and shows it each request."""

    def __init__(self, app: Any) -> None:
        self._app = app
        self._tap: Tap | None = None

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        if scope["type"] == "lifespan":
            with self._running(scope["app"].state.engine_client):
                await self._app(scope, receive, send)
        else:
            await self._app(scope, self._tap.watch(scope, receive) if self._tap else receive, send)

    @contextmanager
    def _running(self, engine: Any) -> Iterator[None]:
        counters = {outcome: _CALLS.labels(outcome) for outcome in ("logged", *LOSSES)}
        log = CallLog(SETTINGS, lambda outcome, calls: counters[outcome].inc(calls))
        self._tap = Tap(log, SETTINGS.sample, engine.model_config.served_model_name)
        engine.generate = self._tap.around(engine.generate)
        logger.info("Logging %g%% of the calls, with their text, in %s.", 100 * SETTINGS.sample, SETTINGS.logs)
        following = asyncio.create_task(follow(engine, SETTINGS))
        following.add_done_callback(_report_failure)
        try:
            yield
        finally:
            following.cancel()
            log.close()


def _report_failure(following: asyncio.Task[None]) -> None:
    if not following.cancelled() and (error := following.exception()):
        logger.error("%s is no longer followed, so a new draft needs a restart.", SETTINGS.current, exc_info=error)
