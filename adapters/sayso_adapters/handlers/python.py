"""Python handlers. None runs on the broker's event loop: even an `async def` may block."""

import asyncio
import contextvars
import inspect
import json
import operator
import re
import threading
import traceback
from collections.abc import Awaitable, Callable
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import msgspec

from sayso import api
from sayso.config.settings import Bounds
from sayso.contracts.attempts import Attempt, Reply, Unconvertible
from sayso_adapters.handlers.bodies import bounded
from sayso_adapters.handlers.threads import Mailbox, Pool
from sayso_policies.shapes import Shape

if TYPE_CHECKING:
    from sayso.contracts.functions import Function


_STARS = "**********"  # How pydantic writes a secret.
_QUOTED_INPUT = re.compile(r"(?<=, )input_value=.*, (?=input_type=)")


class Functions:
    """Each contract has its own threads, so one that hangs starves no other. Coroutines share one loop."""

    def __init__(self, bounds: Callable[[], Bounds]) -> None:
        self.draining = False  # What starts now might be cut off half way.
        self._bounds = bounds
        self._home: Mailbox[tuple[Attempt, Reply]] = Mailbox(
            asyncio.get_running_loop(), lambda ended: ended[0].finish(ended[1])
        )
        self._pools: dict[str, Pool[Attempt]] = {}
        self._tasks: dict[Attempt, asyncio.Task[None]] = {}

    def start(self, attempt: Attempt, function: "Function") -> None:
        name = attempt.contract.spec.name
        if function.is_async:
            self._coroutines.post(partial(self._run, attempt))
            return
        if name not in self._pools:
            self._pools[name] = Pool(f"sayso-{name}", self._run, lambda: self._bounds().handlers)
        self._pools[name].submit(attempt)

    def _run(self, attempt: Attempt) -> None:
        handler = attempt.contract.handler
        assert handler and handler.function
        function = handler.function
        if not attempt.begin():
            return
        if self.draining and not attempt.caller.checking:
            self._home.post((attempt, Reply("unsent", why="Sayso is stopping")))
            return
        try:
            api.running.set(attempt.context)
            value = function.call(**function.arguments(attempt.fields))
            if function.is_async:
                self._spawn(attempt, value)
            elif type(value) is not dict and inspect.isawaitable(value):  # A plain decorator hides an `async def`.
                self._coroutines.post(partial(contextvars.copy_context().run, self._spawn, attempt, value))
            else:
                self._home.post((attempt, self._returned(value, attempt)))
        except BaseException as error:  # noqa: BLE001  The boundary with the user's code, which may even exit.
            self._home.post((attempt, _raised(error)))

    def _spawn(self, attempt: Attempt, value: Awaitable[Any]) -> None:
        self._tasks[attempt] = task = self._loop.create_task(self._wait(attempt, value))
        if attempt.contract.spec.effect == "read":
            attempt.stop = partial(self._loop.call_soon_threadsafe, task.cancel)

    async def _wait(self, attempt: Attempt, value: Awaitable[Any]) -> None:
        try:
            reply = self._returned(await value, attempt)
        except BaseException as error:  # noqa: BLE001  The same boundary.
            reply = Reply("lost", why="it was cancelled") if self._tasks[attempt].cancelling() else _raised(error)
        del self._tasks[attempt]
        self._home.post((attempt, reply))

    def _returned(self, value: Any, attempt: Attempt) -> Reply:
        try:
            plain = msgspec.to_builtins({} if value is None else value, enc_hook=_plain, str_keys=True)
            if (marks := attempt.contract.secret_output) and _STARS in str(plain):
                plain = _revealed(plain, msgspec.to_builtins(value, enc_hook=_exposed, str_keys=True), marks)
            body = msgspec.json.encode(plain)
            if b"null" in body:  # msgspec writes NaN as null.
                json.dumps(plain, allow_nan=False)
        except (TypeError, ValueError, RecursionError) as error:
            return Reply("broke", _text({"unencodable": str(error)}), "its result is not JSON")
        return bounded(Reply("returned", body, value=plain), self._bounds())

    @cached_property
    def _coroutines(self) -> Mailbox[Callable[[], object]]:
        import uvloop

        def run() -> None:
            asyncio.set_event_loop(loop)
            while True:  # A handler's own task may stop the loop, by exiting.
                try:
                    loop.run_forever()
                except (SystemExit, KeyboardInterrupt):
                    continue

        loop = self._loop = uvloop.new_event_loop()
        threading.Thread(target=run, name="sayso-coroutines", daemon=True).start()
        return Mailbox(loop, operator.call)


def _plain(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", by_alias=True)
    if hasattr(value, "get_secret_value"):
        return _STARS
    if hasattr(value, "keys"):  # Such as a database row.
        return dict(value)
    raise TypeError(f"a value of the type {type(value).__name__} has no form in JSON")


def _exposed(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        return value.model_dump(by_alias=True)
    return (
        value.get_secret_value()
        if hasattr(value, "get_secret_value")
        else dict(value)
        if hasattr(value, "keys")
        else None
    )


def _revealed(starred: Any, exposed: Any, shape: Shape, marked: bool = False) -> Any:
    """A secret is the agent's to have where the contract declares a sensitive field, and nowhere else."""
    marked = marked or shape.sensitive
    if isinstance(starred, dict) and isinstance(exposed, dict):
        return {key: _revealed(item, exposed.get(key), shape.field(key), marked) for key, item in starred.items()}
    if isinstance(starred, list | tuple) and isinstance(exposed, list | tuple) and len(starred) == len(exposed):
        return [_revealed(item, other, shape.items, marked) for item, other in zip(starred, exposed, strict=True)]
    return exposed if marked and starred == _STARS else starred


def _raised(error: BaseException) -> Reply:
    if isinstance(error, Unconvertible):
        return Reply("unfit", misfits=error.misfits)
    if isinstance(error, api.ToolError):
        code, message = (_printable(getattr(part, "value", part)) for part in (error.code, error.message))
        return Reply("failed", _text({"code": code, "message": message}), message, code)
    frames = [
        f"{frame.f_code.co_filename}:{line} in {frame.f_code.co_name}"
        for frame, line in traceback.walk_tb(error.__traceback__)
    ]
    said = "".join(traceback.format_exception_only(error)).strip()
    said = _QUOTED_INPUT.sub("", said)  # pydantic quotes what it was given, cut in a way that defeats masking.
    return Reply("broke", _text({"exception": said, "traceback": frames[1:][-30:]}), "it raised an exception")


def _printable(value: object) -> str:
    return str(value).encode(errors="backslashreplace").decode()


def _text(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False).encode(errors="replace")
