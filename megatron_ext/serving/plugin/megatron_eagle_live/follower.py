"""Follows the home's `current`, and has the workers swap in each draft that it leads to."""

import asyncio
import logging
import time
from typing import TYPE_CHECKING, Any

import psutil

from .errors import Refusal
from .settings import Settings
from .versions import Sighting, changed_since, look_at

if TYPE_CHECKING:
    from .recorder import Recorder

logger = logging.getLogger("vllm.megatron_eagle")

_LOOK_EVERY_S = 0.25
_ASK_EVERY_S = 0.05
_RECORD_EVERY_S = 60
_RETRY_AFTER_S = 60
_REMEDIES = {
    "restart": "A restart is needed to serve it.",
    "replace": "Don't restart on it. Restore its files, or run `megatron-eagle rollback`.",
    "retry": "It is tried again in a minute.",
}


async def follow(engine: Any, settings: Settings) -> None:
    """Runs until it is cancelled. Of several API servers, the first acts for all, since they share their engines."""
    if engine.engine_core.client_index:
        return
    if engine.vllm_config.speculative_config is None:
        while not await asyncio.to_thread(look_at, settings.current):
            await asyncio.sleep(_LOOK_EVERY_S)
        logger.warning("%s now has a draft. A restart is needed to serve it, since vLLM has none.", settings.current)
        return
    from .recorder import Recorder  # It needs vLLM.

    await Follower(engine, settings, Recorder(settings.home)).run()


class Follower:
    """Keeps a server's draft the one that `current` leads to, as far as that is safe."""

    def __init__(self, engine: Any, settings: Settings, recorder: "Recorder") -> None:
        self._engine, self._settings, self._recorder = engine, settings, recorder
        self._seen: Sighting | None = None
        self._served: Sighting | None = None
        self._digest: str | None = None
        """The digest of the draft that every worker has, if that is known."""
        self._obstacle: str | None = None
        """Why this server can swap in no draft at all."""
        self._retry_at = float("inf")

    async def run(self) -> None:
        await self.rehearse()
        record_at = time.monotonic() + _RECORD_EVERY_S
        try:
            while True:
                await asyncio.sleep(_LOOK_EVERY_S)
                sighting = await self._look()
                if sighting != self._seen or time.monotonic() > self._retry_at:
                    await self.react_to(sighting)
                if time.monotonic() > record_at:
                    await self._recorder.record()
                    record_at = time.monotonic() + _RECORD_EVERY_S
        finally:
            await self._recorder.record()

    async def rehearse(self) -> None:
        """Loads the served draft once more, so that a server that can't swap says so now, and not at a promotion."""
        self._served = self._seen = await self._look()
        self._announce()
        try:
            if self._served is None:
                raise Refusal(f"{self._settings.current} disappeared during the start", "restart")
            await self._swap(self._served)
        except Refusal as refusal:
            self._obstacle = f"this server failed to reload its first draft: {refusal.reason}"
            logger.warning("A restart is needed after each promotion, because %s.", self._obstacle)
            if await asyncio.to_thread(changed_since, self._settings.current, psutil.Process().create_time()):
                self._served = None  # vLLM may have loaded the link's earlier draft.
                self._announce()
        else:
            logger.info("Serving %s, and following %s.", self._served, self._settings.current)

    async def react_to(self, sighting: Sighting | None) -> None:
        """Swaps in the draft that `current` now leads to, or logs why not."""
        self._seen, self._retry_at = sighting, float("inf")
        if sighting is None:
            self._recorder.is_current.set(False)
            await self._report_absence()
            return
        try:
            if self._obstacle and sighting != self._served:
                raise Refusal(self._obstacle, "restart")
            if not self._obstacle and await self._swap(sighting):
                await self._drop_old_keys()
        except Refusal as refusal:
            if refusal.remedy == "retry":
                self._retry_at = time.monotonic() + _RETRY_AFTER_S
            self._recorder.is_current.set(False)
            goes_on = f"The server goes on with {self._served or 'its draft'}."
            logger.error("Refused %s, because %s. %s %s", sighting, refusal.reason, goes_on, _REMEDIES[refusal.remedy])
            return
        await self._recorder.record()
        self._served = sighting
        self._announce()
        logger.info("Serving %s.", sighting)

    def _announce(self) -> None:
        self._recorder.begin(self._served.version if self._served else None)
        self._recorder.is_current.set(self._served is not None)

    async def _swap(self, sighting: Sighting) -> bool:
        """Has every worker check the draft, and only then load it. Returns False if they already have it."""
        try:
            await self._on_workers("read", str(sighting.folder))
            while None in (digests := set(await self._on_workers("digest"))):
                await asyncio.sleep(_ASK_EVERY_S)
            if len(digests) > 1 or await asyncio.to_thread(look_at, sighting.folder) != sighting:
                raise Refusal("its files changed while the workers read them", "retry")
            if digests == {self._digest}:
                return False
            self._digest = None  # If the load fails in one data-parallel engine, the others have the new draft.
            await self._on_workers("load")
            (self._digest,) = digests
            return True
        finally:
            await self._on_workers("forget")

    async def _on_workers(self, step: str, *arguments: str) -> list[Any]:
        """Runs a step of the swap on every worker, between two of its engine's steps.

        `collective_rpc` itself would give the replies of only the first data-parallel engine.
        """
        call = "collective_rpc", "megatron_eagle_swap", None, (step, *arguments), None
        replies = [reply for engine in await self._engine.engine_core.call_utility_all_async(*call) for reply in engine]
        if refused := [reply for reply in replies if "reason" in reply]:
            share = f" on {len(refused)} of {len(replies)} workers" if len(refused) < len(replies) else ""
            raise Refusal(refused[0]["reason"] + share, refused[0]["remedy"])
        return [reply["result"] for reply in replies]

    async def _drop_old_keys(self) -> None:
        """Empties the prefix cache, where a much-used prompt would keep the old draft's keys for good.

        Running requests are preempted for that, and go on where they were.
        """
        if self._engine.vllm_config.cache_config.enable_prefix_caching:
            try:
                await self._engine.reset_prefix_cache(reset_running_requests=True)
            except Exception as error:  # vLLM raises no narrower class.
                logger.warning("Cached prompts keep the old draft's keys, and may accept less: %s", error)

    async def _report_absence(self) -> None:
        goes_on = f"The server goes on with {self._served or 'its draft'} until {self._settings.current} is back."
        if await asyncio.to_thread(look_at, self._settings.home / "withdrawn"):
            logger.warning("The draft was withdrawn, because the home's target has changed. %s", goes_on)
        else:
            logger.warning("The link to the draft is gone, or leads nowhere. %s", goes_on)

    async def _look(self) -> Sighting | None:
        return await asyncio.to_thread(look_at, self._settings.current)
