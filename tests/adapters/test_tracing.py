"""Spans are received over OTLP, on HTTP and on gRPC, by servers built on the protocol's own definitions."""

import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from tests.contracts import shelf
from tests.contracts.service import service as http_service
from tests.harness import KEY, TESTS, free_port, rule, scripted, until

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
TRACEPARENT = f"00-{TRACE}-{PARENT}-01"
SERVER, CLIENT = 2, 3
INSTRUMENTED_CLIENT = """
import asyncio, sys, httpx2, mcp
from mcp.client.streamable_http import streamable_http_client
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor

provider = TracerProvider()
provider.add_span_processor(SimpleSpanProcessor(OTLPSpanExporter()))
trace.set_tracer_provider(provider)

async def main(url, key):
    for mode in ("legacy", "auto"):
        http = httpx2.AsyncClient(headers={"X-Sayso-Key": key}, timeout=60)
        async with http, mcp.Client(streamable_http_client(url, http_client=http), mode=mode) as client:
            with provider.get_tracer("agent").start_as_current_span("turn"):
                await client.call_tool("sdk_get_sum", {"a": 1, "b": 2})

asyncio.run(main(*sys.argv[1:]))
"""


class Receiver(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans, self.raw = [], b""

    def Export(self, request, context=None):
        self.raw += request.SerializeToString()
        for batch in request.resource_spans:
            service = attributes(batch.resource)["service.name"]
            self.spans += [(service, span) for scope in batch.scope_spans for span in scope.spans]
        return trace_service_pb2.ExportTraceServiceResponse()

    def named(self, name):
        return [span for _, span in self.spans if span.name == name]


def attributes(holder):
    values = {item.key: getattr(item.value, item.value.WhichOneof("value")) for item in holder.attributes}
    return {
        key: [v.string_value for v in value.values] if hasattr(value, "values") else value
        for key, value in values.items()
    }


@pytest.fixture
def receiver():
    receiver = Receiver()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            if self.path == "/v1/traces":
                receiver.Export(trace_service_pb2.ExportTraceServiceRequest.FromString(body))
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        receiver.url = f"http://127.0.0.1:{server.server_port}"
        yield receiver
        server.shutdown()


@pytest.mark.slow
def test_one_trace_runs_from_the_client_through_sayso_into_the_server(project, receiver):
    env = f'env = {{ OTEL_EXPORTER_OTLP_ENDPOINT = "{receiver.url}", OTEL_SERVICE_NAME = "server" }}'
    server = f"[servers.sdk]\ncommand = '{sys.executable}'\nargs = ['{TESTS}/servers/official.py']\n{env}\n"
    endpoint = {"OTEL_EXPORTER_OTLP_ENDPOINT": receiver.url}
    project.serve(server + rule("sums", "allow", tools="sdk.get_sum"), env=endpoint)
    command = [sys.executable, "-c", INSTRUMENTED_CLIENT, project.url, KEY]
    assert project.spawn(command, endpoint | {"OTEL_SERVICE_NAME": "agent"}, stderr=subprocess.DEVNULL).wait(60) == 0
    project.stop()

    by_id = {span.span_id: (service, span) for service, span in receiver.spans}
    leaves = [span for service, span in receiver.spans if (service, span.name) == ("server", "tools/call get_sum")]
    assert len(leaves) == 2
    for leaf, call in zip(leaves, project.calls(), strict=True):
        chain = [by_id[leaf.span_id]]
        while chain[0][1].parent_span_id:
            chain.insert(0, by_id[chain[0][1].parent_span_id])
        kinds = [(service, span.kind) for service, span in chain[1:]]
        assert kinds == [("agent", CLIENT), ("sayso", SERVER), ("sayso", CLIENT), ("server", SERVER)]
        assert {span.trace_id.hex() for _, span in chain} == {call["trace_id"]}
        assert (chain[2][1].name, chain[3][1].name) == ("tools/call sdk_get_sum", "tools/call get_sum")
        expected = {
            "mcp.method.name": "tools/call",
            "gen_ai.operation.name": "execute_tool",
            "sayso.call.id": call["id"],
        }
        inbound, outbound = attributes(chain[2][1]), attributes(chain[3][1])
        assert inbound.items() >= (expected | {"sayso.decision": "allow", "sayso.rules": ["sums"]}).items()
        assert outbound.items() >= (expected | {"network.transport": "pipe"}).items()
        assert "gen_ai.tool.call.arguments" not in inbound


def test_a_contracts_trace_runs_through_its_service_and_its_check_without_what_is_sensitive(project, receiver):
    with http_service() as api:
        shelf.contract(project, "look", f'handler = {{ http = "GET {api.url}/" }}', input='{ card = "string" }')
        check = 'postcondition = { tool = "look", args = { card = "args.card" }, when = "size(result) == 0" }'
        body = f'handler = {{ http = "POST {api.url}/" }}\n{check}'
        shelf.contract(project, "pay", body, effect="write", input='{ card = "string:sensitive" }')
        shelf.serve(project, f'[tracing]\nendpoint = "{receiver.url}"\npayloads = true\n')
        assert project.client().post("pay", {"card": "4111-1111"}, {"traceparent": TRACEPARENT}).status == 200
    project.stop()
    (pay,), (post,), (look,), (get,) = map(receiver.named, ("execute_tool pay", "POST", "execute_tool look", "GET"))
    parents = [span.parent_span_id for span in (pay, post, look, get)]
    assert parents == [bytes.fromhex(PARENT), pay.span_id, pay.span_id, look.span_id]
    assert api.seen[0].headers["traceparent"].startswith(f"00-{TRACE}-{post.span_id.hex()}")
    assert [attributes(span)["sayso.call.id"] for span in (pay, look)] == [call["id"] for call in project.calls()]
    assert attributes(pay)["gen_ai.tool.call.arguments"] == '{"card":"[masked]"}' and b"4111-1111" not in receiver.raw


def test_the_config_turns_it_on_and_payloads_are_masked(project, receiver):
    token = "ghp_" + "a1" * 18
    tracing = f'[tracing]\nendpoint = "{receiver.url}"\npayloads = true\n'
    client = project.serve(scripted(more='env = { TOKEN = "configured-1234" }') + tracing).client()
    client.call("s_echo", {"env": True, "a": token}, headers={"traceparent": TRACEPARENT})
    client.call("s_delete_all")
    client.call(token, id=token)
    project.stop()
    (echo,), (refused,), (unknown,) = map(
        receiver.named, (f"tools/call {n}" for n in ("s_echo", "s_delete_all", "[masked]"))
    )
    assert (echo.trace_id.hex(), echo.parent_span_id.hex()) == (TRACE, PARENT)
    assert json.loads(attributes(echo)["gen_ai.tool.call.arguments"]) == {"env": True, "a": "[masked]"}
    assert "[masked]" in attributes(echo)["gen_ai.tool.call.result"]
    assert [attributes(refused)[key] for key in ("sayso.decision", "error.type")] == ["ask", "tool_error"]
    assert (attributes(unknown)["rpc.status_code"], unknown.status.code) == ("-32602", 2)
    assert [secret for secret in (token, "configured-1234", KEY) if secret.encode() in receiver.raw] == []


def test_grpc(project):
    receiver, server = Receiver(), grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(receiver, server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    env = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}", "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}
    project.serve(env=env | {"OTEL_SERVICE_NAME": "gate", "OTEL_BSP_SCHEDULE_DELAY": "50"}).client().call("s_echo")
    until(lambda: receiver.named("tools/call s_echo"))
    project.stop()
    server.stop(0)
    assert {service for service, _ in receiver.spans} == {"gate"}


def test_when_off_nothing_is_loaded_and_the_callers_trace_still_passes(project):
    client = project.serve(env={"PYTHONPROFILEIMPORTTIME": "1"}).client()
    client.call("s_echo", meta={"traceparent": TRACEPARENT})
    client.call("s_echo", headers={"traceparent": TRACEPARENT})
    client.call("s_echo", meta={"traceparent": "nonsense"})
    assert [call["trace_id"] for call in project.calls()] == [TRACE, TRACE, None]
    assert [sent["params"]["_meta"]["traceparent"] for sent in project.received()] == [TRACEPARENT] * 2 + ["nonsense"]
    assert "msgspec" in project.output and "opentelemetry" not in project.output


@pytest.mark.slow
def test_a_dead_collector_stops_neither_calls_nor_the_exit(project):
    assert (
        project.serve(env={"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{free_port()}"})
        .client()
        .call("s_echo")
        .code
        == "ok"
    )
    project.stop()
