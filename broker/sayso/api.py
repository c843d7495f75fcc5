"""What a Python handler uses. docs/contracts.md and docs/handlers.md describe it."""

import sys
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

_F = TypeVar("_F", bound=Callable[..., Any])
DECLARATIONS = "__sayso_contracts__"


class ToolError(Exception):
    """Fails a call with one of its contract's `errors`. The message is for the model."""

    def __init__(self, code: str, message: str = "") -> None:
        super().__init__(code, message)
        self.code, self.message = code, message

    def __str__(self) -> str:
        return f"{self.code}: {self.message}" if self.message else str(self.code)


class Context(NamedTuple):
    """The call that a handler is running. `operation` is its id in the log, and the same in every attempt."""

    operation: str
    agent: str
    subject: Mapping[str, Any]
    session: str | None
    version: str


class Declaration(NamedTuple):
    function: Callable[..., Any]
    keys: dict[str, Any]
    line: int


running: ContextVar[Callable[[], Context]] = ContextVar("sayso")


def context() -> Context:
    if (found := running.get(None)) is None:
        raise LookupError("sayso.context() works only inside a handler that Sayso has called")
    return found()


def contract(*bare: object, **keys: Any) -> Callable[[_F], _F]:
    """Declare a function as a contract and its handler. It takes the keys of a contract file.

    The name, description, input and output default to the function's name, docstring, parameters and return type.
    The function itself is left as it is.
    """
    if bare:
        raise TypeError('it takes keywords only: @sayso.contract(version="1.0.0", effect="read")')
    caller = sys._getframe(1)
    declarations, line = caller.f_globals.setdefault(DECLARATIONS, []), caller.f_lineno

    def declare(function: _F) -> _F:
        declarations.append(Declaration(function, keys, line))
        return function

    return declare
