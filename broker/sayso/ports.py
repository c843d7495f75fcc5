"""What doors and targets exchange with the pipeline."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Literal, Protocol

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from sayso_policies.values import Call
from sayso_policies.veil import Veil

Status = Literal["ok", "error", "refused", "cancelled", "unknown", "fallback"]
Fault = Literal["model", "contract", "upstream", "sayso"]
Code = Literal[
    "UNKNOWN_TOOL",
    "INVALID_INPUT",
    "DENIED",
    "APPROVAL_PENDING",
    "UNAVAILABLE",
    "AUDIT_UNAVAILABLE",
    "CONTRACT_VIOLATION",
    "OUTCOME_UNKNOWN",
]
Attributes = Mapping[str, str | int | float | list[str]]

_AFTER_DISPATCH: Mapping[Code, Status] = {"CONTRACT_VIOLATION": "error", "OUTCOME_UNKNOWN": "unknown"}
_ADVICE: Mapping[Code, str] = {
    "UNKNOWN_TOOL": "List the tools to see which exist.",
    "INVALID_INPUT": "Nothing ran. Correct the arguments and call again.",
    "DENIED": "Nothing ran. Do not repeat the call or work around this; tell the user if you cannot go on without it.",
    "APPROVAL_PENDING": "Nothing ran. Tell the user, and repeat the same call once they have allowed it in Sayso.",
    "UNAVAILABLE": "Nothing ran. You may try again shortly.",
    "AUDIT_UNAVAILABLE": "Nothing ran, because it could not be recorded. Tell the user, and try again later.",
    "CONTRACT_VIOLATION": "It may have acted: check whether it did before you try again.",
    "OUTCOME_UNKNOWN": "It may have acted: check whether it did before you try again.",
}


class Misfit(Struct, frozen=True):
    """What is wrong with one field. For the whole object, `field` is empty."""

    field: str
    problem: str


def listed(misfits: Sequence[Misfit]) -> str:
    ends = ("" if misfit.problem.endswith(("?", ".")) else "." for misfit in misfits)
    return " ".join(f"[{one.field or 'the object'}] {one.problem}{end}" for one, end in zip(misfits, ends, strict=True))


class Refusal(Struct, frozen=True):
    """Sayso's own answer, in place of a tool's."""

    code: Code
    why: str
    fault: Fault | None = None
    advice: str | None = None
    misfits: tuple[Misfit, ...] = ()

    @classmethod
    def of_input(cls, lead: str, misfits: Sequence[Misfit], fault: Fault = "model") -> "Refusal":
        return cls("INVALID_INPUT", f"{lead}. {listed(misfits)}", fault, None, tuple(misfits))

    def for_read(self) -> "Refusal":
        return (
            replace(self, advice="The tool only reads, so you may try again.") if self.code in _AFTER_DISPATCH else self
        )

    def masked(self, mask: Callable[[str], str]) -> "Refusal":
        misfits = tuple(Misfit(mask(one.field), mask(one.problem)) for one in self.misfits)
        return Refusal(self.code, mask(self.why), self.fault, self.advice, misfits)

    @property
    def text(self) -> str:
        return f"{self.code}: {self.why} {self.advice or _ADVICE[self.code]}"

    def result(self) -> "Result":
        return Result(
            _AFTER_DISPATCH.get(self.code, "refused"),
            msgspec.json.encode({"code": self.code, "message": self.text}),
            self.fault,
            refusal=self,
        )


class Receipt(Struct, frozen=True, gc=False):
    """What a contract's result says of itself. `operation` is the id of the call that ran, which a `repeat` did not."""

    operation: str
    version: str
    code: str | None = None  # Of a declared error.
    evidence: bytes | None = None
    repeat: bool = False
    deprecation: str | None = None


class Record(Struct, frozen=True, gc=False):
    """What the log keeps of a result, where that is not simply its content. Both are JSON text."""

    content: bytes
    notes: bytes | None = None


class Result(Struct, frozen=True):
    """What came back. `content` is its JSON text, which is logged, and goes out untouched unless it had to be masked.

    `wire` is the target's note to the door on how the content was framed. The core never reads it.
    """

    status: Status
    content: bytes
    fault: Fault | None = None
    wire: object = None
    refusal: Refusal | None = None
    structured: bytes | None = None  # Of a finished call: the part that an output schema describes, or `null`.
    receipt: Receipt | None = None
    record: Record | None = None


CANCELLED_UNSENT = Result("cancelled", b'{"sent":false}')
CANCELLED = Result("cancelled", b'{"sent":true}')


class Caller:
    """The party that waits for a call. A door's subclass adds the ways in which a target can reach it."""

    idempotency_key: str | None = None
    viewers: Sequence[str | None] = ()  # The sessions in which it may have been shown the tools, its own first.
    checking = False  # It is a contract, looking for the effect of a call.
    veil: Veil | None = None

    def __init__(self, headers: Mapping[str, str] | None = None) -> None:
        self.headers = headers or {}
        self.extras: bytes | None = None  # JSON of whatever else the target will be sent, for the log.
        self.gone = False
        self.on_gone: Callable[[], object] | None = None

    def detached(self) -> "Caller":
        """The same party, for a call that Sayso makes on its behalf and that goes on if it leaves."""
        return Caller(self.headers)

    def for_check(self, veil: Veil | None) -> "Caller":
        other = self.detached()
        other.checking, other.veil = True, veil
        return other

    def leave(self) -> None:
        """The caller has cancelled, or can no longer be answered."""
        if not self.gone:
            self.gone = True
            if self.on_gone:
                self.on_gone()


class Target(Protocol):
    async def invoke(self, call: Call, caller: Caller) -> Result:
        """Run the call once at most. Say `UNAVAILABLE` only if it surely did not run."""


class Tools(Target, Protocol):
    """The target behind the catalog."""

    async def locate(self, server: str) -> str | None:
        """Wait for a server that is starting to list its tools. If it has never done so, say why."""


class Span(Protocol):
    @property
    def trace_id(self) -> str | None: ...

    def annotate(self, attributes: Attributes) -> None: ...

    def fail(self, error_type: str) -> None: ...

    def carrier(self) -> dict[str, str]:
        """The W3C fields that make this span the parent of another process's."""


class Tracer(Protocol):
    """Where tracing is off there is no tracer, and nothing is spent on it."""

    payloads: bool

    def span(
        self,
        name: str,
        attributes: Attributes,
        kind: Literal["server", "client", "internal"] = "internal",
        parents: tuple[Mapping[str, str], ...] = (),
    ) -> AbstractContextManager[Span]:
        """A child of the first carrier in `parents` that names a span, else of the current span."""

    def current(self) -> Span: ...
