"""The five reference servers give the same answers through Sayso as directly."""

import json
import subprocess
import sys
from pathlib import Path

import anyio
import mcp
import mcp_types as t
import pytest

from tests.harness import ERAS, TESTS, needs_node, rule

pytestmark = pytest.mark.filterwarnings("ignore::mcp.shared.exceptions.MCPDeprecationWarning")

NPM, BIN = TESTS / "node/node_modules/@modelcontextprotocol", Path(sys.executable).parent
NOON = {"source_timezone": "UTC", "time": "12:00", "target_timezone": "Asia/Tokyo"}
ADA = {"name": "Ada", "entityType": "person", "observations": ["é"]}
# Each server's command, and its calls. FOLDER stands for a repository that holds a.txt.
SERVERS = {
    "git": (
        [BIN / "mcp-server-git"],
        [("git_status", {"repo_path": "FOLDER"}), ("git_show", {"repo_path": "FOLDER", "revision": "x"})],
    ),
    "time": (
        [BIN / "mcp-server-time"],
        [("convert_time", NOON), ("get_current_time", {"timezone": "Mars"}), ("convert_time", {})],
    ),
    "memory": (
        ["node", NPM / "server-memory/dist/index.js"],
        [("create_entities", {"entities": [ADA]}), ("read_graph", {}), ("delete_entities", {"entityNames": ["Ada"]})],
    ),
    # It is given no folder: it must get that from the client's roots.
    "filesystem": (
        ["node", NPM / "server-filesystem/dist/index.js"],
        [
            ("read_text_file", {"path": "FOLDER/a.txt"}),
            ("list_allowed_directories", {}),
            ("read_text_file", {"path": "/nowhere"}),
        ],
    ),
    "everything": (
        ["node", NPM / "server-everything/dist/index.js"],
        [
            ("echo", {"message": "é"}),
            ("get-sum", {"a": "x"}),
            ("get-tiny-image", {}),
            ("get-annotated-message", {"messageType": "error", "includeImage": True}),
            ("get-structured-content", {"location": "Chicago"}),
            ("get-resource-links", {"count": 2}),
            ("trigger-sampling-request", {"prompt": "Hello"}),
            ("trigger-elicitation-request", {}),
            ("get-roots-list", {}),
        ],
    ),
}


def plain(result):
    """Without what belongs to the era's envelope: the direct client may not get the era that it would like."""
    fields = result.model_dump(mode="json", by_alias=True, exclude_none=True)
    for tool in fields.get("tools", ()):
        tool.pop("execution", None)  # The SDK drops this in the modern era.
    return {key: value for key, value in fields.items() if key not in ("_meta", "resultType", "ttlMs", "cacheScope")}


async def transcript(client, calls, folder):
    await client.list_tools()
    await anyio.sleep(0.5)  # Two of these servers ask for roots, or add tools, just after they start.
    said = [client.instructions, client.server_info.name]
    for name, arguments in calls:
        said.append(
            plain(await client.call_tool(name, json.loads(json.dumps(arguments).replace("FOLDER", str(folder)))))
        )
    said.append(plain(await client.list_tools(cache_mode="refresh")))
    if client.server_capabilities.resources and (resources := await client.list_resources()).resources:
        said += map(
            plain,
            (resources, await client.list_resource_templates(), await client.read_resource(resources.resources[0].uri)),
        )
    if client.server_capabilities.prompts and (prompts := await client.list_prompts()).prompts:
        said += map(plain, (prompts, await client.get_prompt("args-prompt", {"city": "Oslo"})))
        said.append(
            plain(
                await client.complete(
                    t.PromptReference(name="completable-prompt"), {"name": "department", "value": "S"}
                )
            )
        )
    return said


@pytest.mark.parametrize("name", ["git", "time", *(pytest.param(name, marks=needs_node) for name in list(SERVERS)[2:])])
@pytest.mark.slow
async def test_the_same_answers(project, name):
    (command, *args), calls = [str(part) for part in SERVERS[name][0]], SERVERS[name][1]
    folder, env = project.folder / "repo", {"MEMORY_FILE_PATH": str(project.folder / "memory.jsonl")}
    subprocess.run(["git", "init", "-q", folder], check=True)
    (folder / "a.txt").write_text("héllo")

    async def rooted(context):
        return t.ListRootsResult(roots=[t.Root(uri=folder.as_uri())])

    async def sampled(context, params):
        return t.CreateMessageResult(role="assistant", content=t.TextContent(type="text", text="Hi"), model="none")

    async def elicited(context, params):
        return t.ElicitResult(action="decline")

    answers = {"list_roots_callback": rooted, "sampling_callback": sampled, "elicitation_callback": elicited}
    server = f"command = '{command}'\nargs = {args}\nenv.MEMORY_FILE_PATH = '{env['MEMORY_FILE_PATH']}'"
    project.serve(f"[servers.s]\n{server}\n{rule('all', 'allow', tools='*')}")
    for era in ERAS:
        launch = mcp.StdioServerParameters(command=command, args=args, env=env)
        async with mcp.Client(launch, mode="legacy" if era == "legacy" else "auto", **answers) as direct:
            expected = await transcript(direct, calls, folder)
        async with project.official_client(era, "/s", **answers) as through:
            assert await transcript(through, calls, folder) == expected
        assert not expected[2].get("isError")
