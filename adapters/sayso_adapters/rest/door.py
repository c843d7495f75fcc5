"""`POST /tools/NAME[@VERSION]`: the body is the arguments, and the answer's body is the output."""

import json
from collections.abc import Mapping

import msgspec

from sayso.broker import Broker
from sayso.clock import call_id
from sayso.contracts.registry import ANY_VERSION
from sayso.pipeline import Pipeline
from sayso.ports import Caller, Code, Result, Tracer
from sayso_adapters.http import identity
from sayso_adapters.http.access import agent_of
from sayso_adapters.http.messages import JSON, Rejected, Request, Response
from sayso_adapters.mcp import spans, wire
from sayso_policies.arguments import BadArguments
from sayso_policies.values import Call

DECLARED_ERROR = 409
STATUS: Mapping[Code, int] = {
    "UNKNOWN_TOOL": 404,
    "INVALID_INPUT": 422,
    "DENIED": 403,
    "APPROVAL_PENDING": 403,
    "UNAVAILABLE": 503,
    "AUDIT_UNAVAILABLE": 503,
    "CONTRACT_VIOLATION": 502,
    "OUTCOME_UNKNOWN": 504,
}
_MOST_EVIDENCE = 3000  # Reverse proxies allow 4 KiB for all the headers.


class RestDoor:
    def __init__(self, broker: Broker, pipeline: Pipeline, tracer: Tracer | None) -> None:
        self.used = False  # An agent is pointed at this port.
        self._broker, self._pipeline, self._tracer = broker, pipeline, tracer

    async def handle(self, request: Request, path: str) -> Response:
        agent, self.used = agent_of(request, self._broker), True
        if request.method != "POST" or not path:
            raise Rejected(405, "call a tool with POST /tools/NAME; /openapi.json lists them", {"allow": "POST"})
        input, headers = await self._arguments(request), request.headers
        name, _, version = path.partition("@")
        caller, subject = Caller(headers), headers.get("x-sayso-subject")
        try:
            session = identity.session_id(headers.get("x-sayso-session"))
            acting_for = {} if subject is None else identity.subject(subject.encode(errors="surrogateescape"))
            caller.idempotency_key = identity.idempotency_key(headers.get("idempotency-key"))
        except BadArguments as error:
            raise Rejected(400, str(error)) from None
        caller.viewers = (session,) if session else ()
        request.on_gone(caller.leave)

        def call(trace: str | None) -> Call:
            return Call(
                id=call_id(),
                agent=agent,
                door="http",
                tool=name,
                version=version or ANY_VERSION,
                input=input,
                subject=acting_for,
                session=session,
                trace=trace,
            )

        if self._tracer is None:
            return _response(await self._pipeline.run(call(spans.trace_id(headers)), caller))
        attributes = {
            "http.request.method": "POST",
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": name[:200],
        }
        with self._tracer.span(f"execute_tool {name[:200]}", attributes, "server", spans.carriers_in(headers)) as span:
            result = await self._pipeline.run(call(span.trace_id), caller)
            spans.conclude(span, result)
            span.annotate({"http.response.status_code": (response := _response(result)).status})
            return response

    async def describe(self, request: Request, path: str) -> Response:
        from sayso_adapters.rest.openapi import document

        agent = agent_of(request, self._broker)
        if request.method not in ("GET", "HEAD") or path:
            raise Rejected(405, "read it with GET /openapi.json", {"allow": "GET"})
        return Response(
            200, self._broker.redactor.for_agent(msgspec.json.encode(document(self._broker.catalog, agent)))
        )

    async def _arguments(self, request: Request) -> bytes:
        bounds = self._broker.config.settings.bounds
        data = (await request.read_json(bounds.message_size)).removeprefix(b"\xef\xbb\xbf").strip() or b"{}"
        if wire.deeper_than(data, bounds.json_depth):
            raise Rejected(400, f"the JSON is nested more than {bounds.json_depth} levels deep")
        if wire.members(data) is None:
            raise Rejected(400, "the body must be one JSON object, the tool's arguments")
        return data


def _response(result: Result) -> Response:
    headers, body, status = dict(JSON), result.content, 200
    if refusal := result.refusal:
        status = STATUS[refusal.code]
        fields = {"fields": refusal.misfits} if refusal.misfits else {}
        body = msgspec.json.encode({"code": refusal.code, "message": refusal.text, **fields})
    if receipt := result.receipt:
        status = DECLARED_ERROR if receipt.code else status
        headers["x-sayso-operation"], headers["x-sayso-version"] = receipt.operation, receipt.version
        flags = {
            "x-sayso-repeat": receipt.repeat,
            "x-sayso-fallback": result.status == "fallback",
            "x-sayso-deprecated": receipt.deprecation,
        }
        headers |= {name: "true" for name, raised in flags.items() if raised}
        if receipt.evidence:
            evidence = json.loads(receipt.evidence)
            brief = {key: evidence[key] for key in ("tool", "call", "held")}
            headers["x-sayso-evidence"] = (
                whole if len(whole := json.dumps(evidence)) <= _MOST_EVIDENCE else json.dumps(brief)
            )
    return Response(status, body, headers)
