"""A server on the official SDK with every feature of MCP, under the names that the conformance suite calls.

`complete.py` speaks stdio; `complete.py PORT` Streamable HTTP; `complete.py PORT sse` the old transport.
"""

import asyncio
import json
import sys
import warnings

import mcp_types as t
from mcp.server import MCPServer
from mcp.server.mcpserver import Context, RequestStateSecurity
from mcp.server.mcpserver.prompts.base import UserMessage
from mcp.shared.exceptions import MCPError

warnings.simplefilter("ignore")
server = MCPServer(
    "complete",
    version="1",
    instructions="Ask for anything.",
    log_level="CRITICAL",
    request_state_security=RequestStateSecurity(keys=[b"0123456789abcdef" * 2]),
)

PIXEL = t.ImageContent(
    type="image",
    mime_type="image/png",
    data="iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg==",
)
SILENCE = t.AudioContent(
    type="audio", mime_type="audio/wav", data="UklGRiQAAABXQVZFZm10IBAAAAABAAEAQB8AAEAfAAABAAgAZGF0YQAAAAA="
)


def text(words):
    return t.TextContent(type="text", text=words)


def embedded(uri):
    return t.EmbeddedResource(
        type="resource", resource=t.TextResourceContents(uri=uri, mime_type="text/plain", text="Inside.")
    )


def form(**fields):
    return {"type": "object", "properties": fields}


def elicit(**fields):
    return t.ElicitRequest(params=t.ElicitRequestFormParams(message="Please say.", requested_schema=form(**fields)))


QUESTION = [t.SamplingMessage(role="user", content=text("What is the capital of France?"))]
SAMPLE = t.CreateMessageRequest(params=t.CreateMessageRequestParams(messages=QUESTION, max_tokens=20))
NAME, CONFIRM, ROOTS = elicit(name={"type": "string"}), elicit(ok={"type": "boolean"}), t.ListRootsRequest()
OPTIONS = [{"const": value, "title": value.title()} for value in ("one", "two")]
WORDS = {"type": "string", "enum": ["one", "two"]}


def add_constant(name, *content):
    server.add_tool(lambda: t.CallToolResult(content=list(content)), name=name, description="Gives fixed content.")


def add_pushing(name, schema):
    """A tool that asks in the legacy way."""

    async def tool(ctx: Context, message: str = "Please say.") -> str:
        answer = await ctx.session.elicit_form(message, schema, related_request_id=ctx.request_id)
        return f"Elicitation completed: action={answer.action}, content={json.dumps(answer.content)}"

    server.add_tool(tool, name=name, description="Asks the user.")


def add_asking(name, *rounds, stateful=True):
    """A tool that asks in the modern way, one round after another."""

    async def tool(ctx: Context) -> str | t.InputRequiredResult:
        done, given = int(ctx.request_state or 0), ctx.input_responses or {}
        done += rounds[done].keys() <= given.keys()
        if done < len(rounds):
            return t.InputRequiredResult(input_requests=rounds[done], request_state=str(done) if stateful else None)
        return f"state-ok: {[answer.model_dump(mode='json', exclude_none=True) for answer in given.values()]}"

    server.add_tool(tool, name=f"test_input_required_result_{name}", description="Needs input.")


add_constant("test_simple_text", text("This is a simple text response for testing."))
add_constant("test_image_content", PIXEL)
add_constant("test_audio_content", SILENCE)
add_constant("test_embedded_resource", embedded("test://embedded-resource"))
add_constant("test_multiple_content_types", text("Three kinds."), PIXEL, embedded("test://mixed-content-resource"))
add_pushing("test_elicitation", form(username={"type": "string"}, email={"type": "string"}))
add_pushing(
    "test_elicitation_sep1034_defaults",
    form(
        name={"type": "string", "default": "John Doe"},
        age={"type": "integer", "default": 30},
        score={"type": "number", "default": 95.5},
        status={"type": "string", "enum": ["active", "inactive", "pending"], "default": "active"},
        verified={"type": "boolean", "default": True},
    ),
)
add_pushing(
    "test_elicitation_sep1330_enums",
    form(
        untitledSingle=WORDS,
        titledSingle={"type": "string", "oneOf": OPTIONS},
        legacyEnum=WORDS | {"enumNames": ["One", "Two"]},
        untitledMulti={"type": "array", "items": WORDS},
        titledMulti={"type": "array", "items": {"anyOf": OPTIONS}},
    ),
)
add_asking("elicitation", {"user_name": NAME}, stateful=False)
add_asking("sampling", {"capital_question": SAMPLE}, stateful=False)
add_asking("list_roots", {"client_roots": ROOTS}, stateful=False)
add_asking("request_state", {"confirm": CONFIRM})
add_asking("tampered_state", {"confirm": CONFIRM})
add_asking("multiple_inputs", {"user_name": NAME, "greeting": SAMPLE, "client_roots": ROOTS})
add_asking("multi_round", {"step1": NAME}, {"step2": elicit(color={"type": "string"})})


@server.tool()
def test_input_required_result_capabilities(ctx: Context) -> t.InputRequiredResult:
    """Asks only for what the client can give."""
    offered = {"sample": (ctx.client_capabilities.sampling, SAMPLE), "ask": (ctx.client_capabilities.elicitation, NAME)}
    return t.InputRequiredResult(
        input_requests={k: ask for k, (has, ask) in offered.items() if has is not None}, request_state="0"
    )


@server.tool()
def test_streaming_elicitation() -> t.InputRequiredResult:
    """Asks, and never on a stream."""
    return t.InputRequiredResult(input_requests={"name": NAME})


@server.tool()
def test_missing_capability(ctx: Context) -> str:
    """Needs sampling."""
    if ctx.client_capabilities.sampling is None:
        raise MCPError(t.MISSING_REQUIRED_CLIENT_CAPABILITY, "No sampling.", {"requiredCapabilities": {"sampling": {}}})
    return "It has sampling."


@server.tool()
async def test_sampling(prompt: str, ctx: Context) -> str:
    """Asks the client's model."""
    messages = [t.SamplingMessage(role="user", content=text(prompt))]
    answer = await ctx.session.create_message(messages=messages, max_tokens=100, related_request_id=ctx.request_id)
    return f"LLM response: {answer.content.text}"


@server.tool()
async def list_roots(ctx: Context) -> str:
    """Asks for the roots in the legacy way."""
    return " ".join(str(root.uri) for root in (await ctx.session.list_roots()).roots)


@server.tool()
@server.tool(name="test_logging_tool")
async def test_tool_with_logging(ctx: Context) -> str:
    """Logs as it goes."""
    for level in ("info", "info", "warning"):
        await ctx.log(level, f"At {level}.")
        await asyncio.sleep(0.02)
    return "Logged."


@server.tool()
async def test_tool_with_progress(ctx: Context) -> str:
    """Reports as it goes."""
    for done in (0, 50, 100):
        await ctx.report_progress(done, 100)
        await asyncio.sleep(0.02)
    return "Finished."


@server.tool()
def test_error_handling() -> t.CallToolResult:
    """Fails."""
    return t.CallToolResult(content=[text("This tool intentionally returns an error for testing")], is_error=True)


def add_announcing(name, modern, legacy, *arguments):
    async def tool(ctx: Context) -> str:
        await getattr(ctx, modern)(*arguments)
        if ctx.protocol_version < "2026":
            await getattr(ctx.session, legacy)(*arguments)
        return "Announced."

    server.add_tool(tool, name=name, description="Announces a change.")


add_announcing("test_trigger_tool_change", "notify_tools_changed", "send_tool_list_changed")
add_announcing("test_trigger_prompt_change", "notify_prompts_changed", "send_prompt_list_changed")
add_announcing("touch_resource", "notify_resource_updated", "send_resource_updated", "test://watched-resource")

server.resource("test://static-text", name="text", description="Text.")(
    lambda: "This is the content of the static text resource."
)
server.resource("test://static-binary", name="bytes", description="Bytes.", mime_type="image/png")(lambda: b"\x89PNG")
server.resource("test://watched-resource", name="watched", description="Changes.")(lambda: "Watched.")


@server.resource("test://template/{id}/data")
def by_id(id: str) -> str:
    """Data by id."""
    return json.dumps({"id": id})


@server.prompt()
def test_simple_prompt() -> str:
    """Takes nothing."""
    return "This is a simple prompt for testing."


@server.prompt()
def test_prompt_with_arguments(arg1: str, arg2: str) -> str:
    """Takes two arguments."""
    return f"Prompt with arguments: arg1='{arg1}', arg2='{arg2}'"


@server.prompt()
def test_prompt_with_embedded_resource(resourceUri: str) -> list[UserMessage]:
    """Holds a resource."""
    return [UserMessage(embedded(resourceUri))]


@server.prompt()
def test_prompt_with_image() -> list[UserMessage]:
    """Holds an image."""
    return [UserMessage(PIXEL)]


@server.prompt()
def test_input_required_result_prompt(ctx: Context) -> str | t.InputRequiredResult:
    """Needs input."""
    if "user_context" in (ctx.input_responses or {}):
        return "Thank you."
    return t.InputRequiredResult(input_requests={"user_context": elicit(context={"type": "string"})})


@server.completion()
async def complete(ref, argument, context):
    return t.Completion(values=[f"{argument.value}-completed"])


async def accept(ctx, params):
    return t.EmptyResult()


for method, params in (
    ("logging/setLevel", t.SetLevelRequestParams),
    ("resources/subscribe", t.SubscribeRequestParams),
    ("resources/unsubscribe", t.UnsubscribeRequestParams),
):
    server._lowlevel_server.add_request_handler(method, params, accept)

if __name__ == "__main__":
    if sys.argv[1:]:
        server.run((*sys.argv[2:], "streamable-http")[0], host="127.0.0.1", port=int(sys.argv[1]))
    else:
        server.run()
