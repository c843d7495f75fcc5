"""Getting a reply from a handler: within its time limit, and again where that is safe."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable
from time import monotonic

from msgspec.structs import replace

from sayso.config.settings import Bounds
from sayso.contracts.attempts import Attempt, Handlers, Reply, Unworkable
from sayso.contracts.contract import Contract
from sayso.contracts.deadlines import Deadlines
from sayso.ports import Caller
from sayso_policies.values import Call

_FIRST_PAUSE = 0.1


class Trier:
    def __init__(self, handlers: Handlers, bounds: Callable[[], Bounds]) -> None:
        self._handlers, self._bounds = handlers, bounds
        self._deadlines = Deadlines()
        self._overdue: Counter[str] = Counter()  # By contract: the handlers that nobody waits for any more.

    async def reply(
        self,
        contract: Contract,
        call: Call,
        caller: Caller,
        operation: str,
        late: Callable[[Awaitable[Reply]], None],
        *,
        patient: bool,
    ) -> Reply | None:
        """None if the caller left while the handler ran, which a `patient` call does not heed.

        `late` is given the reply to come of a handler that is no longer waited for.
        """
        spec, handler = contract.spec, contract.handler
        if handler is None or handler.lacking:
            return Reply("unsent", why=f"the variable {handler.lacking} is not set" if handler else "it has no handler")
        if self._overdue and self._overdue[spec.name] >= self._bounds().handlers:
            return Reply("unsent", why="too many of its calls are still running past their time")
        try:
            fields = handler.given(call.args)
        except Unworkable as error:
            return Reply("unsent", why=f"its handler's arguments cannot be worked out ({error})")

        def give_up() -> None:
            arrival: asyncio.Future[Reply] = asyncio.get_running_loop().create_future()
            if attempt.give_up(arrival.set_result):
                self._overdue[spec.name] += 1
                arrival.add_done_callback(lambda _: self._arrived(spec.name))
                late(arrival)

        deadline, number, reached = monotonic() + spec.timeout, 1, None
        while True:
            attempt = Attempt(contract, fields, call, caller, operation)
            attempt.repeats = number > 1
            self._deadlines.set(give_up, deadline)
            caller.on_gone = None if patient else give_up
            try:
                self._handlers.start(attempt)
                reply = await attempt.outcome
            finally:
                self._deadlines.call_off(give_up)
                caller.on_gone = None
            if reply is None:
                why = "Sayso is stopping" if monotonic() < deadline else f"it did not answer within {spec.timeout:g} s"
                return (
                    None
                    if caller.gone and not patient
                    else Reply("broke" if spec.effect == "read" else "lost", why=why)
                )
            if reply.again is None and number == 1:
                return reply
            reached = reached if reply.kind == "unsent" else reply  # "Nothing ran" must be true of every attempt.
            pause = max(reply.again or 0, _FIRST_PAUSE * 2 ** (number - 1))
            spent = not spec.repeatable or number > spec.retries or monotonic() + pause >= deadline
            if reply.again is None or spent or caller.gone:
                return replace(reached or reply, attempts=number)
            await asyncio.sleep(pause)
            number += 1

    def stop_waiting(self) -> None:
        self._deadlines.bring_forward()

    def _arrived(self, name: str) -> None:
        self._overdue -= Counter([name])
