"""Giving each attempt to its kind of handler."""

import asyncio
import logging
from collections.abc import Awaitable
from typing import TYPE_CHECKING

from sayso.broker import Broker
from sayso.contracts.attempts import Attempt, Reply
from sayso.ports import Result, Tracer
from sayso_adapters.handlers import tool
from sayso_adapters.handlers.bodies import bounded
from sayso_adapters.handlers.python import Functions
from sayso_adapters.mcp.upstream.servers import Servers

if TYPE_CHECKING:
    from sayso_adapters.handlers.http import Requests

log = logging.getLogger("sayso")


class Dispatch:
    def __init__(self, broker: Broker, servers: Servers, tracer: Tracer | None) -> None:
        self._broker, self._servers, self._tracer = broker, servers, tracer
        self._functions = Functions(lambda: broker.config.settings.bounds)
        self._requests: Requests | None = None
        self._tasks: set[asyncio.Task[None]] = set()

    def start(self, attempt: Attempt) -> None:
        handler = attempt.contract.handler
        assert handler
        if handler.function:
            self._functions.start(attempt, handler.function)
        elif attempt.repeats and (pin := self._broker.catalog.pins.get(handler.spec.tool or "")) and pin.changed:
            attempt.finish(Reply("unsent", why="its tool's definition has changed, so the call will need approval"))
        elif attempt.begin():
            work = self._http().send(attempt) if handler.spec.http else tool.call(self._servers, attempt)
            self._tasks.add(task := asyncio.create_task(self._finishing(attempt, work)))
            task.add_done_callback(self._tasks.discard)
            if handler.spec.http:
                attempt.stop = lambda: asyncio.get_running_loop().call_soon(task.cancel)  # Once it has begun.

    def output_of(self, result: Result) -> bytes:
        return tool.output_of(result, as_text=False)

    def drain(self) -> None:
        self._functions.draining = True

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        if self._requests:
            await self._requests.close()

    def _http(self) -> "Requests":
        from sayso_adapters.handlers.http import Requests

        self._requests = self._requests or Requests(lambda: self._broker.config.settings.bounds, self._tracer)
        return self._requests

    async def _finishing(self, attempt: Attempt, work: Awaitable[Reply]) -> None:
        try:
            reply = await work
        except asyncio.CancelledError:
            reply = Reply("lost", why="the wait for it was given up")
        except Exception:  # The boundary with handlers: nothing is known of how far the call got.
            log.exception("a call to %s failed inside Sayso", attempt.contract)
            reply = Reply("lost", why="Sayso failed while running it")
        attempt.finish(bounded(reply, self._broker.config.settings.bounds))
