"""The port through which all durable state changes: events, and claims that succeed with them or not at all."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Protocol, TypeVar

from msgspec import Struct

from sayso_audit.reader import Reader

T = TypeVar("T")


class Event(Struct, frozen=True, gc=False):
    """`body` is kept for good. `content` and `notes` are the payload, which lies apart. All three are JSON text."""

    kind: str
    time: str
    body: bytes
    call: str | None = None
    session: str | None = None
    content: bytes | None = None
    notes: bytes | None = None


class Put(Struct, frozen=True):
    """Set a key, or with None remove it."""

    key: str
    value: str | None


class Swap(Struct, frozen=True):
    """Set a key if it holds `expected`. With `expected=None` this takes the key once."""

    key: str
    expected: str | None
    value: str | None


class Add(Struct, frozen=True):
    """Add to a key's total, unless that would pass `bound`."""

    key: str
    amount: int
    bound: int


class Keep(Struct, frozen=True):
    """Keep a schema or policy under the SHA-256 of its text."""

    hash: str
    kind: str
    text: bytes


Claim = Put | Swap | Add | Keep


class Committed(Struct, frozen=True):
    """The events and claims are on disk."""


class Conflict(Struct, frozen=True):
    """Nothing was written, because this claim did not hold."""

    claim: Claim


class StoreUnavailable(Exception):
    """The commit is not known to be durable. If it is only slow, `late` will tell whether it was written."""

    def __init__(self, cause: str, late: "asyncio.Future[bool] | None" = None) -> None:
        super().__init__(cause)
        self.late = late


class Store(Protocol):
    @property
    def head(self) -> int:
        """The position of the last committed event."""

    @property
    def problem(self) -> str | None:
        """Why the last commit failed, if it did."""

    def commit(
        self, events: Sequence[Event], claims: Sequence[Claim] = (), *, owed: bool = False
    ) -> Awaitable[Committed | Conflict]:
        """Resolve within a bounded time, or raise `StoreUnavailable`.

        An `owed` commit records what has already happened, and may use the room that is kept for such records.
        """

    async def writable(self) -> bool:
        """Whether a new call could be recorded now."""

    def watch(self, key: str) -> Awaitable[None]:
        """Resolve when a later commit changes the key."""

    async def read(self, query: Callable[[Reader], T]) -> T:
        """Run a query off the event loop, or raise `StoreUnavailable`."""

    async def close(self) -> None: ...
