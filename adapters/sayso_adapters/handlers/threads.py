"""Threads for functions that may block, and the way back to the event loop.

A hand-over between threads costs more than most of a call, so a burst of work shares one. A worker wakes the next only
while work is left, and that one gets to run only if the first blocks.
"""

import asyncio
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress

Job = Callable[[], object]
_IDLE_SECONDS = 60.0


class Mailbox:
    """Runs jobs on a loop, whichever thread they come from."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop, self._rung = loop, False
        self._jobs: deque[Job] = deque()

    def post(self, job: Job) -> None:
        self._jobs.append(job)
        if not self._rung:
            self._rung = True
            with suppress(RuntimeError):  # The broker has stopped.
                self._loop.call_soon_threadsafe(self._empty)

    def _empty(self) -> None:
        self._rung = False
        while self._jobs:
            self._jobs.popleft()()


class Pool:
    """Up to `most` threads, which do not keep the process alive: one may never return."""

    def __init__(self, name: str, most: Callable[[], int]) -> None:
        self._name, self._most = name, most
        self._jobs: deque[Job] = deque()
        self._lock = threading.Lock()
        self._sleepers: list[threading.Lock] = []
        self._threads = 0
        self._waking = self._planned = False

    def submit(self, job: Job) -> None:
        self._jobs.append(job)
        if not self._planned:
            self._planned = True
            asyncio.get_running_loop().call_soon(self._after_burst)

    def _after_burst(self) -> None:
        self._planned = False
        self._wake()

    def _wake(self) -> None:
        with self._lock:
            if self._waking or not self._jobs:
                return
            if self._sleepers:
                self._waking = True
                self._sleepers.pop().release()
            elif self._threads < self._most():
                with suppress(RuntimeError):  # The system has no more threads, so the jobs wait.
                    threading.Thread(target=self._work, name=self._name, daemon=True).start()
                    self._waking, self._threads = True, self._threads + 1

    def _work(self) -> None:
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
        while True:
            with self._lock:
                if not self._jobs:
                    self._sleepers.append(bell)
                    return
                job = self._jobs.popleft()
            if self._jobs and not self._waking:
                self._wake()
            job()
