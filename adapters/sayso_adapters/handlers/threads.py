"""Threads for functions that may block, and the way back to the event loop.

A hand-over between threads costs more than most of a call, so a burst of quick jobs shares one. More threads join in
as soon as a job has been seen to take its time.
"""

import asyncio
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from time import perf_counter
from typing import Generic, TypeVar

_T = TypeVar("_T")
_IDLE_SECONDS = 60.0
_QUICK_SECONDS, _STUCK_SECONDS = 0.0002, 0.002


class Mailbox(Generic[_T]):
    """Hands items to `take` on a loop, whichever thread they come from."""

    def __init__(self, loop: asyncio.AbstractEventLoop, take: Callable[[_T], object]) -> None:
        self._loop, self._take, self._rung = loop, take, False
        self._items: deque[_T] = deque()

    def post(self, item: _T) -> None:
        self._items.append(item)
        if not self._rung:
            self._rung = True
            with suppress(RuntimeError):  # The broker has stopped.
                self._loop.call_soon_threadsafe(self._empty)

    def _empty(self) -> None:
        self._rung = False
        while self._items:
            self._take(self._items.popleft())


class Pool(Generic[_T]):
    """Hands jobs to `work` on up to `most` threads, which do not keep the process alive: one may never return."""

    def __init__(self, name: str, work: Callable[[_T], object], most: Callable[[], int]) -> None:
        self._name, self._work, self._most = name, work, most
        self._loop = asyncio.get_running_loop()
        self._jobs: deque[_T] = deque()
        self._lock = threading.Lock()
        self._sleepers: list[threading.Lock] = []
        self._threads = 0
        self._waking = self._planned = self._watching = self._quick = False

    def submit(self, job: _T) -> None:
        self._jobs.append(job)
        if not self._planned:
            self._planned = True
            self._loop.call_soon(self._after_burst)

    def _after_burst(self) -> None:
        self._planned = False
        self._wake()
        self._watch()

    def _watch(self) -> None:
        if self._jobs and not self._watching:
            self._watching = True
            self._loop.call_later(_STUCK_SECONDS, self._look)

    def _look(self) -> None:
        """Jobs that are still waiting may be behind one that is not quick after all."""
        self._watching = False
        if self._jobs and not self._planned:
            self._quick = False
            self._wake()
        if self._sleepers or self._threads < self._most():  # Or else each thread takes a job when it is free.
            self._watch()

    def _wake(self) -> None:
        with self._lock:
            if self._waking or not self._jobs:
                return
            if self._sleepers:
                self._waking = True
                self._sleepers.pop().release()
            elif self._threads < self._most():
                with suppress(RuntimeError):  # The system has no more threads, so the jobs wait.
                    threading.Thread(target=self._live, name=self._name, daemon=True).start()
                    self._waking, self._threads = True, self._threads + 1

    def _live(self) -> None:
        bell = threading.Lock()
        bell.acquire()
        while True:
            with self._lock:
                self._waking = False
            self._drain(bell)
            if not bell.acquire(timeout=_IDLE_SECONDS):
                with self._lock:
                    if bell in self._sleepers:
                        self._sleepers.remove(bell)
                        self._threads -= 1
                        return
                bell.acquire()

    def _drain(self, bell: threading.Lock) -> None:
        jobs = self._jobs
        while True:
            try:
                job = jobs.popleft()
            except IndexError:
                with self._lock:
                    if not jobs:
                        self._sleepers.append(bell)
                        return
                continue
            if jobs and not (self._quick or self._waking):
                self._wake()
            began = perf_counter()
            self._work(job)
            self._quick = perf_counter() - began < _QUICK_SECONDS
