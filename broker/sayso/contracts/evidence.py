"""Running a check: a read that goes through the pipeline like any call, and a condition on what it shows."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any

from msgspec.structs import replace

from sayso.clock import call_id
from sayso.contracts.attempts import Unworkable
from sayso.contracts.formulas import Check, Variables
from sayso.contracts.verdicts import decode, encode
from sayso.ports import Caller, Result
from sayso_policies.values import Call

Evidence = dict[str, Any]
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 2.0


class Inspector:
    """`output_of` gives the value in the result of a server's tool."""

    def __init__(self, run: Callable[[Call, Caller], Awaitable[Result]], output_of: Callable[[Result], bytes]) -> None:
        self._run, self._output_of = run, output_of

    async def inspect(self, check: Check, variables: Variables, parent: Call, caller: Caller) -> Evidence:
        """`held` is true or false, or null where the check could not be made; a `problem` says what went wrong."""
        deadline, pause = time.monotonic() + check.within, _FIRST_PAUSE
        while True:
            evidence: Evidence = {"tool": check.tool, "call": None, "when": check.when.source, "held": None}
            try:
                await self._look(check, variables, parent, caller, evidence)
            except Unworkable as error:
                evidence["problem"] = str(error)
            if evidence["held"] or (left := deadline - time.monotonic()) <= 0:
                return evidence
            await asyncio.sleep(min(pause, left))
            pause = min(pause * 2, _LONGEST_PAUSE)

    async def _look(self, check: Check, variables: Variables, parent: Call, caller: Caller, evidence: Evidence) -> None:
        input = encode(check.args.build(variables))
        call = replace(
            parent,
            id=call_id(),
            tool=check.tool,
            version=check.version,
            input=input,
            args={},
            key=None,
            parent=parent.id,
        )
        evidence["call"] = call.id
        result = await self._run(call, caller)
        if result.receipt and result.receipt.code:  # Such as NOT_FOUND, for what should have been made.
            evidence["held"] = False
            raise Unworkable(f"it answered {result.receipt.code}")
        if result.status != "ok":
            raise Unworkable(f"it answered {result.refusal.code}" if result.refusal else "it failed")
        try:
            shown = {**variables, "result": decode(result.content if result.receipt else self._output_of(result))}
        except (ValueError, RecursionError):
            raise Unworkable("its result cannot be read") from None
        evidence["observed"] = check.observed(shown)
        evidence["held"] = check.holds(shown)
