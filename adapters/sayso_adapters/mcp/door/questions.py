"""Putting a server's question to a client: on its stream if it is legacy, and as a result if it is modern."""

import asyncio
import secrets
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from sayso.pipeline import Pipeline
from sayso.ports import CANCELLED, Caller, Refusal, Result
from sayso_adapters.mcp import eras, protocol, wire
from sayso_adapters.mcp.door.calls import call_of, refused
from sayso_adapters.mcp.exchange import Client, Exchange, Unreachable
from sayso_adapters.mcp.wire import Answer, Members, Message, RpcError
from sayso_policies.arguments import decode
from sayso_policies.values import Call

PATIENCE_SECONDS = 600.0
_PER_AGENT = 1000
_OURS = "sayso-"
_UNANSWERED = RpcError(protocol.INTERNAL_ERROR, "the client did not answer").answer

_Ask = Callable[[], Awaitable[Answer]]


class _Interview:
    """A modern client's call, kept running between the requests in which the client answers its server."""

    def __init__(self, method: str, exchange: Exchange, work: Coroutine[Any, Any, Answer | None]) -> None:
        self.exchange, self.identity = exchange, _identity(method, exchange)
        self.questions: dict[str, tuple[object, asyncio.Future[Answer]]] = {}
        self.news = asyncio.Event()
        self.task = asyncio.create_task(work)
        self.task.add_done_callback(lambda _: self.news.set())
        self.expiry: asyncio.TimerHandle | None = None

    async def ask(self, method: str, params: Members) -> Answer:
        if self.task.done():
            raise Unreachable
        key, answer = _OURS + secrets.token_hex(4), asyncio.get_running_loop().create_future()
        plain = {name: value for name, value in params.items() if name != "task"}
        self.questions[key] = {"method": method, "params": plain}, answer
        self.news.set()
        try:
            return await answer  # type: ignore[no-any-return]
        finally:
            del self.questions[key]

    def drop_questions(self) -> None:
        for _, answer in self.questions.values():
            if not answer.done():
                answer.set_exception(Unreachable())


class Questions:
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._sent: dict[tuple[str, str | None, str], asyncio.Future[Answer]] = {}
        self._interviews: dict[str, _Interview] = {}
        self._per_agent: Counter[str] = Counter()

    async def ask_legacy(self, exchange: Exchange, server: str, method: str, params: Members) -> Answer:
        return await self._governed(exchange, server, method, params, lambda: self._send(exchange, method, params))

    def answered(self, client: Client, response: Message) -> None:
        waiting = self._sent.get((client.agent, client.connection, wire.value(response.id, str) or ""))
        if waiting and not waiting.done():
            waiting.set_result(Answer.of(response))

    def client_left(self, connection: str) -> None:
        for (_, owner, _), waiting in self._sent.items():
            if owner == connection and not waiting.done():
                waiting.set_result(_UNANSWERED)
        for state, interview in list(self._interviews.items()):
            if interview.exchange.client.connection == connection:
                self._abandon(state)

    async def interview(
        self, method: str, exchange: Exchange, work: Callable[[], Coroutine[Any, Any, Answer | None]]
    ) -> Answer | None:
        """Run a modern client's call until it ends or a legacy server asks something; or go on with such a call."""
        state = wire.value(exchange.params.get("requestState"), str) or ""
        if state.startswith(_OURS):
            return await self._until_news(self._resume(state, method, exchange))
        if not exchange.profile.questions:
            return await work()
        interview = _Interview(method, exchange, work())

        def ask(exchange: Exchange, server: str, method: str, params: Members) -> Awaitable[Answer]:
            if self._per_agent[exchange.client.agent] >= _PER_AGENT:
                raise Unreachable
            return self._governed(exchange, server, method, params, lambda: interview.ask(method, params))

        exchange.ask = ask
        return await self._until_news(interview)

    async def vet(self, exchange: Exchange, server: str, result: bytes) -> Refusal | None:
        """Decide the sampling that a modern server asks a modern client for. The answers come with the retry."""

        async def hand_over() -> Answer:
            return Answer(b'{"handedToClient":true}')

        for request in (wire.members(wire.at(result, "inputRequests")) or {}).values():
            if wire.value(wire.at(request, "method"), str) == protocol.SAMPLING:
                input = bytes(wire.at(request, "params") or b"{}")
                if refusal := (await self._sample(exchange, server, input, _Asking(hand_over))).refusal:
                    why = f"The server's request for a model's help was refused. {refusal.why}"
                    return Refusal(refusal.code, why, advice="The call did not finish, and may have begun to act.")
        return None

    async def _governed(self, exchange: Exchange, server: str, method: str, params: Members, ask: _Ask) -> Answer:
        if method != protocol.SAMPLING:
            return await ask()
        result = await self._sample(exchange, server, wire.encode(params), asking := _Asking(ask))
        if asking.unreachable:
            raise Unreachable
        if result.refusal:
            return refused(result.refusal).answer
        return Answer(result.content, asking.error)

    async def _sample(self, exchange: Exchange, server: str, input: bytes, asking: "_Asking") -> Result:
        """A server's request for a model's help is a call, whose target is the client."""
        caller = Caller(exchange.headers)
        call = call_of(exchange, f"sampling:{server}", input, exchange.call_id)
        try:
            return await asyncio.shield(self._pipeline.run(call, caller, asking))
        finally:
            caller.leave()

    async def _send(self, exchange: Exchange, method: str, params: Members) -> Answer:
        client, id = exchange.client, _OURS + secrets.token_hex(12)
        if not exchange.send(wire.request(id, method, eras.question_for(exchange.profile, params))):
            raise Unreachable
        waiting = self._sent[client.agent, client.connection, id] = asyncio.get_running_loop().create_future()
        try:
            await asyncio.wait([waiting], timeout=PATIENCE_SECONDS)
            return waiting.result() if waiting.done() else _UNANSWERED
        finally:
            del self._sent[client.agent, client.connection, id]
            if not waiting.done():
                exchange.send(wire.request(None, "notifications/cancelled", {"requestId": id}))

    async def _until_news(self, interview: _Interview) -> Answer | None:
        while not interview.task.done():
            if open := {key: request for key, (request, answer) in interview.questions.items() if not answer.done()}:
                state = _OURS + secrets.token_urlsafe(24)
                self._interviews[state] = interview
                self._per_agent[interview.exchange.client.agent] += 1
                interview.expiry = asyncio.get_running_loop().call_later(PATIENCE_SECONDS, self._abandon, state)
                interview.exchange.send = lambda _: False  # This request is over, and the next has not begun.
                return Answer(
                    wire.encode({"resultType": "input_required", "inputRequests": open, "requestState": state})
                )
            interview.news.clear()
            await interview.news.wait()
        interview.drop_questions()
        return interview.task.result()

    def _resume(self, state: str, method: str, retry: Exchange) -> _Interview:
        interview = self._interviews.get(state)
        if interview is None or interview.identity != _identity(method, retry):
            text = "this requestState has expired, was used, or belongs to another call; the first call may have acted"
            raise RpcError(protocol.INVALID_PARAMS, text)
        self._forget(state)
        for key, given in (wire.members(retry.params.get("inputResponses")) or {}).items():
            if key in interview.questions and wire.members(given) is not None:
                interview.questions[key][1].set_result(Answer(bytes(given)))
        first = interview.exchange
        first.send, first.meta, first.level, retry.on_gone = retry.send, retry.meta, retry.level, first.leave
        if retry.gone:
            first.leave()
        return interview

    def _abandon(self, state: str) -> None:
        interview = self._forget(state)
        interview.exchange.leave()
        interview.drop_questions()

    def _forget(self, state: str) -> _Interview:
        interview = self._interviews.pop(state)
        self._per_agent[interview.exchange.client.agent] -= 1
        if interview.expiry:
            interview.expiry.cancel()
        return interview


class _Asking:
    """The client, as the target of a sampling call."""

    def __init__(self, ask: _Ask) -> None:
        self._ask = ask
        self.unreachable = False
        self.error: int | None = None

    async def invoke(self, call: Call, caller: Caller) -> Result:
        asking = asyncio.ensure_future(self._ask())
        caller.on_gone = asking.cancel
        await asyncio.wait([asking])
        if asking.cancelled():
            return CANCELLED
        if isinstance(asking.exception(), Unreachable):
            self.unreachable = True
            return Refusal("UNAVAILABLE", "The client could not be asked.").result()
        self.error = asking.result().error
        return Result("ok" if self.error is None else "error", asking.result().body)


def _identity(method: str, exchange: Exchange) -> object:
    """What a retry must repeat: who calls, and what."""
    params = {key: exchange.params.get(key, wire.NULL) for key in ("name", "uri", "arguments")}
    return method, exchange.home, exchange.client.server, decode(wire.encode(params).decode())
