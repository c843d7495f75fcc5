"""Python handlers. None runs on the broker's event loop: even an `async def` may block."""

import asyncio
import inspect
import json
import threading
import traceback
from collections.abc import Awaitable, Callable
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import msgspec

from sayso import api
from sayso.config.settings import Bounds
from sayso.contracts.attempts import Attempt, Reply, Unconvertible
from sayso_adapters.handlers.threads import Mailbox, Pool

if TYPE_CHECKING:
    from sayso.contracts.functions import Function


class Functions:
    """Each contract has its own threads, so one that hangs starves no other. Coroutines share one loop."""

    def __init__(self, bounds: Callable[[], Bounds]) -> None:
        self._bounds = bounds
        self._home = Mailbox(asyncio.get_running_loop())
        self._pools: dict[str, Pool] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def start(self, attempt: Attempt, function: "Function") -> None:
        name = attempt.contract.spec.name
        if function.is_async:
            self._coroutines.post(partial(self._run, attempt, function, self._spawn))
            return
        if name not in self._pools:
            self._pools[name] = Pool(f"sayso-{name}", lambda: self._bounds().handlers)
        self._pools[name].submit(partial(self._run, attempt, function, self._hand_over))

    def _run(self, attempt: Attempt, function: "Function", awaiting: Callable[[Attempt, Awaitable[Any]], None]) -> None:
        if not attempt.begin():
            return
        try:
            api.running.set(_context(attempt))
            value = function.call(**function.arguments(attempt.fields))
            if type(value) is not dict and inspect.isawaitable(value):
                awaiting(attempt, value)
                return
            reply = self._returned(value)
        except BaseException as error:  # noqa: BLE001  The boundary with the user's code, which may even exit.
            reply = _raised(error)
        self._home.post(partial(attempt.finish, reply))

    def _hand_over(self, attempt: Attempt, value: Awaitable[Any]) -> None:
        """A plain decorator around an `async def` hides what it is until it has been called."""
        self._home.post(lambda: self._coroutines.post(partial(self._spawn, attempt, value)))

    def _spawn(self, attempt: Attempt, value: Awaitable[Any]) -> None:
        async def wait() -> None:
            attempt.stop = partial(self._coroutines.post, task.cancel)
            try:
                api.running.set(_context(attempt))
                reply = self._returned(await value)
            except BaseException as error:  # noqa: BLE001  The same boundary.
                reply = Reply("lost", why="it was cancelled") if task.cancelling() else _raised(error)
            self._tasks.discard(task)
            self._home.post(partial(attempt.finish, reply))

        self._tasks.add(task := asyncio.get_running_loop().create_task(wait()))

    def _returned(self, value: Any) -> Reply:
        try:
            plain = msgspec.to_builtins({} if value is None else value, enc_hook=_plain, str_keys=True)
            body = msgspec.json.encode(plain)
            if b"null" in body:  # msgspec writes NaN as null.
                json.dumps(plain, allow_nan=False)
        except (TypeError, ValueError, RecursionError) as error:
            return Reply("broke", _text({"unencodable": str(error)}), "its result is not JSON")
        if len(body) > (most := self._bounds().message_size):
            return Reply("broke", _text({"bytes": len(body)}), f"its result is larger than {most:,} bytes")
        return Reply("returned", body)

    @cached_property
    def _coroutines(self) -> Mailbox:
        import uvloop

        def run() -> None:
            asyncio.set_event_loop(loop)
            while True:  # A handler's own task may stop the loop, by exiting.
                try:
                    loop.run_forever()
                except (SystemExit, KeyboardInterrupt):
                    continue

        loop = uvloop.new_event_loop()
        threading.Thread(target=run, name="sayso-coroutines", daemon=True).start()
        return Mailbox(loop)


def _context(attempt: Attempt) -> api.Context:
    call = attempt.call
    return api.Context(attempt.operation, call.agent, dict(call.subject), call.session, attempt.contract.spec.version)


def _plain(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", by_alias=True)
    if hasattr(value, "keys"):  # Such as a database row.
        return dict(value)
    raise TypeError(f"a {type(value).__name__} has no form in JSON")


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
    return Reply("broke", _text({"exception": said, "traceback": frames[1:][-30:]}), "it raised an exception")


def _printable(value: object) -> str:
    return str(value).encode(errors="backslashreplace").decode()


def _text(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False).encode(errors="replace")
