"""The store on SQLite: whatever queues up during one commit goes into the next, with one sync for all of it."""

import asyncio
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue

from sayso_audit.reader import Reader
from sayso_audit.schema import LogError
from sayso_audit.store import Claim, Committed, Conflict, Event, Keep, Put, StoreUnavailable, T
from sayso_audit.writer import Entry, Outcome, Writer

DEADLINE_SECONDS = 5.0
_LARGE_GROUP = 64
_STALLED = "the log's disk does not answer"

_Waiter = asyncio.Future[Committed | Conflict]


class SqliteStore:
    def __init__(self, path: Path) -> None:
        self.problem: str | None = None
        self._path, self._writer = path, Writer(path)
        self._loop = asyncio.get_running_loop()
        self._queued: list[tuple[Entry, _Waiter]] = []
        self._writing: list[tuple[Entry, _Waiter]] = []
        self._late: dict[_Waiter, asyncio.Future[bool]] = {}
        self._deadline: asyncio.TimerHandle | None = None
        self._watchers: dict[str, set[asyncio.Future[None]]] = defaultdict(set)
        self._refusal: str | None = None
        self._groups: SimpleQueue[list[Entry] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="sayso-log", daemon=True)
        self._thread.start()

    @property
    def head(self) -> int:
        return self._writer.head

    def commit(self, events: Sequence[Event], claims: Sequence[Claim] = (), *, owed: bool = False) -> _Waiter:
        waiter: _Waiter = self._loop.create_future()
        if self._refusal:
            waiter.set_exception(StoreUnavailable(self._refusal))
            return waiter
        if not self._queued and not self._writing:
            self._loop.call_soon(self._gather, 1)
        self._queued.append((Entry(events, claims, owed), waiter))
        return waiter

    async def writable(self) -> bool:
        # Only a real write tells whether a full disk has room again, and a sound log is spared the sync.
        claims = [Put("probe", str(time.time_ns()))] if self.problem else []
        with suppress(StoreUnavailable):
            await self.commit((), claims)
        return self.problem is None

    def watch(self, key: str) -> asyncio.Future[None]:
        def forget(done: asyncio.Future[None]) -> None:
            self._watchers[key].discard(done)
            if not self._watchers[key]:
                del self._watchers[key]

        watcher: asyncio.Future[None] = self._loop.create_future()
        watcher.add_done_callback(forget)
        self._watchers[key].add(watcher)
        return watcher

    async def read(self, query: Callable[[Reader], T]) -> T:
        def run() -> T:
            with Reader(self._path) as reader:
                return query(reader)

        try:
            return await asyncio.to_thread(run)
        except LogError as error:
            raise StoreUnavailable("the log cannot be read") from error

    async def close(self) -> None:
        self._refusal = "Sayso is stopping"
        await asyncio.gather(*(waiter for _, waiter in self._writing + self._queued), return_exceptions=True)
        self._groups.put(None)
        await asyncio.to_thread(self._thread.join, DEADLINE_SECONDS)

    def _gather(self, size: int = 0, still: int = 0) -> None:
        """Write the queue once it has stopped growing for two turns of the loop.

        Starting sooner makes smaller groups, and has the two threads fight for the interpreter while the loop is busy.
        """
        if self._writing or not self._queued:
            return
        if still < 2 and len(self._queued) < _LARGE_GROUP:
            self._loop.call_soon(self._gather, len(self._queued), still + 1 if size == len(self._queued) else 0)
        else:
            self._writing, self._queued = self._queued, []
            self._deadline = self._loop.call_later(DEADLINE_SECONDS, self._stall)
            self._groups.put([entry for entry, _ in self._writing])

    def _work(self) -> None:
        while (entries := self._groups.get()) is not None:
            outcomes: Sequence[Outcome]
            try:
                outcomes = self._writer.write(entries)
            except Exception as error:  # noqa: BLE001  The boundary of the writer: any fault refuses its calls.
                outcomes = [f"the log's writer failed ({type(error).__name__})"] * len(entries)
            self._loop.call_soon_threadsafe(self._written, outcomes)
        self._writer.close()

    def _written(self, outcomes: Sequence[Outcome]) -> None:
        assert self._deadline
        self._deadline.cancel()
        if self._refusal is _STALLED:
            self._refusal = None
        written, self._writing = self._writing, []
        for (entry, waiter), outcome in zip(written, outcomes, strict=True):
            if isinstance(outcome, str):
                self.problem = outcome
            elif not entry.owed:
                self.problem = None
            if not waiter.done():
                if isinstance(outcome, str):
                    waiter.set_exception(StoreUnavailable(outcome))
                else:
                    waiter.set_result(outcome)
            elif late := self._late.pop(waiter, None):
                late.set_result(isinstance(outcome, Committed))
            if entry.claims and isinstance(outcome, Committed):
                self._wake(entry.claims)
        self._gather()

    def _wake(self, claims: Sequence[Claim]) -> None:
        for key in {claim.key for claim in claims if not isinstance(claim, Keep)}:
            for watcher in self._watchers.get(key, ()):
                if not watcher.done():
                    watcher.set_result(None)

    def _stall(self) -> None:
        """Stop everyone waiting on a disk that hangs. What is being written may still land."""
        self.problem = _STALLED
        self._refusal = self._refusal or _STALLED
        for _, waiter in self._writing:
            self._late[waiter] = self._loop.create_future()
        queued, self._queued = self._queued, []
        for _, waiter in self._writing + queued:
            if not waiter.done():
                waiter.set_exception(StoreUnavailable(_STALLED, self._late.get(waiter)))
