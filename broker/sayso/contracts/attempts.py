"""What the core exchanges with the adapters that run handlers."""

import asyncio
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, Protocol

from msgspec import Struct

from sayso.api import Context
from sayso.ports import Caller, Misfit, Result
from sayso_policies.values import Call

if TYPE_CHECKING:
    from sayso.contracts.contract import Contract


class Reply(Struct, frozen=True, gc=False):
    """What came of one attempt. `body` is the JSON of what came back, and `why` is fit for the agent.

    `returned`: an output, not yet checked. `failed`: an error with a `code`, perhaps not a declared one. `broke`:
    anything else that came back. `lost`: nothing came back. `unsent` and `unfit`: the handler was not reached, in the
    second case because of the `misfits`. `again` is the pause after which another attempt might do better.
    """

    kind: Literal["returned", "failed", "broke", "lost", "unsent", "unfit"]
    body: bytes = b"null"
    why: str = ""
    code: str | None = None
    misfits: tuple[Misfit, ...] = ()
    again: float | None = None
    attempts: int = 1
    value: Any = None  # The body, parsed, where that is at hand.


class Unworkable(Exception):
    """A formula has no value for this call."""


class Unconvertible(Exception):
    """The handler cannot be given these fields, though its contract's schema lets them through."""

    def __init__(self, misfits: Iterable[Misfit]) -> None:
        self.misfits = tuple(misfits)


class Attempt:
    """One run of a handler. `outcome` is its reply, or None if the wait was given up while the handler ran."""

    __slots__ = (
        "_unclaimed",
        "call",
        "caller",
        "contract",
        "fields",
        "late",
        "operation",
        "outcome",
        "repeats",
        "stop",
    )

    def __init__(
        self, contract: "Contract", fields: Mapping[str, Any], call: Call, caller: Caller, operation: str
    ) -> None:
        self.contract, self.fields, self.call, self.caller, self.operation = contract, fields, call, caller, operation
        self.outcome: asyncio.Future[Reply | None] = asyncio.get_running_loop().create_future()
        self.repeats = False  # Whether an attempt went before it.
        self.late: Callable[[Reply], None] | None = None
        self.stop: Callable[[], object] | None = None  # Set by a handler that can be cancelled.
        self._unclaimed = [True]

    def context(self) -> Context:
        call = self.call
        return Context(self.operation, call.agent, dict(call.subject), call.session, self.contract.spec.version)

    def begin(self) -> bool:
        """Whether the handler may start. Any thread may ask, and only one is ever told yes."""
        try:
            return self._unclaimed.pop()
        except IndexError:
            return False

    def finish(self, reply: Reply) -> None:
        if not self.outcome.done():
            self.outcome.set_result(reply)
        elif self.late:
            self.late(reply)

    def give_up(self, late: Callable[[Reply], None]) -> bool:
        """Stop waiting. True if the handler is running, so that `late` will get its reply."""
        if self.outcome.done():
            return False
        if self.begin():
            self.outcome.set_result(Reply("unsent", why="its handler was busy with other calls"))
            return False
        self.late = late
        self.outcome.set_result(None)
        if self.stop and self.contract.spec.effect == "read":  # To cut a write short would do more harm than good.
            self.stop()
        return True


class Handlers(Protocol):
    def start(self, attempt: Attempt) -> None:
        """Call `begin` before the handler, and if that allows it, `finish` on the event loop exactly once."""

    def output_of(self, result: Result) -> bytes:
        """The JSON value in the result of a server's tool."""
