"""Time limits on one timer. Nearly all are called off, and a timer for each is costly."""

import asyncio
import math
from collections.abc import Callable
from time import monotonic


class Deadlines:
    def __init__(self) -> None:
        self._due: dict[Callable[[], None], float] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._next = math.inf

    def set(self, callback: Callable[[], None], when: float) -> None:
        self._due[callback] = when
        if when < self._next:
            self._arm(when)

    def call_off(self, callback: Callable[[], None]) -> None:
        self._due.pop(callback, None)

    def bring_forward(self) -> None:
        """Every time is up now."""
        self._due = dict.fromkeys(self._due, 0.0)
        self._ring()

    def _arm(self, when: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._next, self._timer = (
            when,
            asyncio.get_running_loop().call_later(max(when - monotonic(), 0.002), self._ring),
        )

    def _ring(self) -> None:
        now, self._next = monotonic(), math.inf
        for callback in [callback for callback, when in self._due.items() if when <= now]:
            del self._due[callback]
            callback()
        if self._due:
            self._arm(min(self._due.values()))
