"""What a running broker does unasked: reload on save, let idle sessions go, and write the outcomes it owes."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

from sayso.broker import Broker
from sayso.config import saves
from sayso.config.source import ConfigError, shown
from sayso_audit.store import StoreUnavailable

log = logging.getLogger("sayso")

_POLL_SECONDS = 0.2
_WRITER_PATIENCE_SECONDS = 30.0


async def forever(chore: Callable[[], Awaitable[None]]) -> None:
    while True:
        try:
            await chore()
        except Exception:  # The boundary of a background task, whose end nobody would notice.
            log.exception("a fault in Sayso; what it was doing starts again")
            await asyncio.sleep(5)


async def reload_on_save(broker: Broker) -> None:
    previous, tried, waiting_since = broker.config.stamps, None, None
    while True:
        await asyncio.sleep(_POLL_SECONDS)
        loaded = broker.config.stamps
        now = saves.stamps(broker.config, [problem.file for problem in broker.reload_problems])
        # A save may take several writes and touch several files, so wait until all is still.
        settled, previous = now == previous, now
        if not settled or now == tried or (now == loaded and not broker.reload_problems):
            waiting_since = None
            continue
        if file := saves.being_written(path for path, stamp in now.items() if stamp != loaded.get(path)):
            if waiting_since is None:
                waiting_since = time.monotonic()
                log.warning("%s: a program is still writing the file; the reload waits for it", shown(file))
            if time.monotonic() - waiting_since < _WRITER_PATIENCE_SECONDS:
                continue
        try:
            await broker.reload()
            tried = None
        except ConfigError as error:
            tried = None if isinstance(error.__cause__, StoreUnavailable) else now  # That passes without a save.


async def tidy(broker: Broker) -> None:
    reported = None
    while True:
        await asyncio.sleep(1)
        broker.sessions.sweep()
        await broker.journal.catch_up()
        if (problem := broker.journal.store.problem) != reported:
            log.error("calls are refused: %s", problem) if problem else log.info("the log takes calls again")
            reported = problem
