"""The conformance suite's client: a broker in front of the suite's server, driven by the official client."""

import asyncio
import json
import os
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import mcp
import mcp_types as t

from tests.harness import Project

SCENARIO = os.environ["MCP_CONFORMANCE_SCENARIO"]
CONTEXT = json.loads(os.environ.get("MCP_CONFORMANCE_CONTEXT") or "{}")
ERA = "modern" if os.environ.get("MCP_CONFORMANCE_PROTOCOL_VERSION", "") >= "2026" else "legacy"
SAMPLES = {"string": "x", "integer": 1, "number": 1, "boolean": True}


async def elicited(context, params):
    fields = params.requested_schema.get("properties", {})
    return t.ElicitResult(
        action="accept", content={name: f.get("default", SAMPLES[f["type"]]) for name, f in fields.items()}
    )


async def sampled(context, params):
    return t.CreateMessageResult(role="assistant", content=t.TextContent(type="text", text="Paris"), model="none")


async def rooted(context):
    return t.ListRootsResult(roots=[])


async def drive(project):
    """Use all that the server offers. Returns whether it asked for a sign-in."""
    callbacks = {"elicitation_callback": elicited, "sampling_callback": sampled, "list_roots_callback": rooted}
    async with project.official_client(ERA, "/s", **callbacks) as client:
        calls = [(call["name"], call.get("arguments")) for call in CONTEXT.get("toolCalls", ())]
        tools = (await client.list_tools()).tools
        for tool in [] if calls or SCENARIO == "json-schema-ref-no-deref" else tools:  # That server only lists.
            fields = tool.input_schema.get("properties", {})
            calls.append(
                (tool.name, {n: SAMPLES.get(fields[n].get("type"), {}) for n in tool.input_schema.get("required", ())})
            )
        texts = [str((await client.call_tool(*call)).content) for call in calls]
        with suppress(mcp.MCPError):
            for resource in (await client.list_resources()).resources if client.server_capabilities.resources else ():
                await client.read_resource(resource.uri)
            for prompt in (await client.list_prompts()).prompts if client.server_capabilities.prompts else ():
                await client.get_prompt(prompt.name)
    (server,) = project.status["servers"]
    return any("sayso login" in text for text in texts) or (
        server["state"] == "down" and "sayso login" in server["last_error"]
    )


def oauth_settings(url):
    if "client_id" not in CONTEXT:
        return 'oauth = { client_metadata_url = "https://conformance-test.local/client-metadata.json" }'
    from mcp.client.oauth import InMemoryOAuthStore, OAuthApp

    found = asyncio.run(OAuthApp("test", store=InMemoryOAuthStore()).auth(url, user_id="test").discover())
    client = f'client_id = "{CONTEXT["client_id"]}", client_secret = "{CONTEXT["client_secret"]}"'
    return f'oauth = {{ issuer = "{found.authorization_server.issuer}", {client} }}'


def main(url):
    with tempfile.TemporaryDirectory() as folder:
        project = Project(Path(folder))
        try:
            oauth = oauth_settings(url) if SCENARIO.startswith("auth/") else ""
            project.serve(f'[servers.s]\nurl = "{url}"\n{oauth}\n[[rules]]\nname = "all"\ntools = "*"\nthen = "allow"')
            for _ in range(3):
                if not asyncio.run(drive(project)):
                    break
                if (login := project.login("s")).returncode:
                    sys.exit(login.stderr)
        finally:
            project.close()
            print(project.output, file=sys.stderr)


main(sys.argv[-1])
