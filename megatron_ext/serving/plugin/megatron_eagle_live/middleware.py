"""The entry point for `--middleware`. Each API server has one, which adds no route."""

import asyncio
from typing import Any

from .follower import follow
from .settings import Settings

# vLLM imports this module as it builds its app. An error here stops the server, and a later one would not.
SETTINGS = Settings.from_environment()


class Middleware:
    """An ASGI middleware that starts the plugin with the server."""

    def __init__(self, app: Any) -> None:
        self._app = app

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        if scope["type"] != "lifespan":
            await self._app(scope, receive, send)
            return
        following = asyncio.create_task(follow(scope["app"].state.engine_client, SETTINGS))
        try:
            await self._app(scope, receive, send)
        finally:
            following.cancel()
