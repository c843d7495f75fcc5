"""How a server has been faring, and how long to leave it alone after it fails."""

import asyncio
import logging
import time
from collections.abc import Callable

from sayso_adapters.mcp.upstream.transport import NotSent, Trouble

log = logging.getLogger("sayso")

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.5, 30.0
_STEADY_SECONDS = 30.0
_FOLDERS = 256


class Health:
    """Failures count by working folder: a server may start in one client's and not in another's."""

    def __init__(self, name: str, mask: Callable[[str], str]) -> None:
        self.began = time.monotonic()
        self.tried = asyncio.Event()
        self.trouble: Trouble | None = None  # Why the last attempt to reach it failed, if it did.
        self.last_error: str | None = None
        self.sluggish: set[str] = set()  # The lists that it kept waiting when it was last asked for them.
        self._name, self._mask = name, mask
        self._rests: dict[str | None, tuple[Trouble, float, float]] = {}
        self._pause_after_death = 0.0

    def rest(self, cwd: str | None) -> float:
        """The seconds until it may be tried again."""
        return max(self._rests[cwd][1] - time.monotonic(), 0) if cwd in self._rests else 0

    def require_rested(self, cwd: str | None) -> None:
        if self.rest(cwd):
            raise NotSent(str(self._rests[cwd][0]))

    def failure(self, cwd: str | None) -> str | None:
        """Why it did not start in this folder, if it did not."""
        return self._mask(self._rests[cwd][0].in_full) if cwd in self._rests else None

    def end_rests(self) -> None:
        self._rests.clear()
        if self.trouble:
            self.began = time.monotonic()
            self.tried.clear()

    def started(self, cwd: str | None) -> None:
        if self.trouble:
            log.info('server "%s" is up', self._name)
        self.trouble = None
        self._rests.pop(cwd, None)
        self.tried.set()

    def failed(self, cwd: str | None, trouble: Trouble) -> None:
        pause = _longer(self._rests.pop(cwd)[2] if cwd in self._rests else 0)
        self._rests[cwd] = trouble, time.monotonic() + pause, pause
        if len(self._rests) > _FOLDERS:
            del self._rests[next(iter(self._rests))]
        self.trouble = trouble
        self.note(trouble, cwd)
        self.tried.set()

    def died(self, trouble: Trouble, lifetime: float) -> float:
        """How long to wait before starting it again unasked. A call starts it at once."""
        self.note(trouble)
        self._pause_after_death = _longer(0 if lifetime > _STEADY_SECONDS else self._pause_after_death)
        return self._pause_after_death

    def note(self, trouble: Trouble, cwd: str | None = None) -> None:
        text = self._mask(f"in {cwd}, {trouble.in_full}" if cwd else trouble.in_full)
        if text != self.last_error:
            log.error('server "%s": %s', self._name, text)
        self.last_error = text


def _longer(pause: float) -> float:
    return min(max(2 * pause, _FIRST_PAUSE_SECONDS), _LONGEST_PAUSE_SECONDS)
