"""The official Python and TypeScript clients, with the reference servers and a server on the official SDK."""

import json
import subprocess
import sys

import pytest

from tests.harness import ERAS, KEY, TESTS, free_port, listening, needs_node, until

FILESYSTEM = TESTS / "node/node_modules/@modelcontextprotocol/server-filesystem/dist/index.js"


@pytest.fixture(scope="module")
def served(shared_project):
    project, port = shared_project, free_port()
    project.spawn([sys.executable, TESTS / "servers/official.py", str(port)], stderr=subprocess.DEVNULL)
    project.repo = project.folder / "repo"
    subprocess.run(["git", "init", "-q", project.repo], check=True)
    (project.repo / "a.txt").write_text("héllo")
    files = f"[servers.files]\ncommand = 'node'\nargs = ['{FILESYSTEM}', '{project.repo}']\n"
    until(lambda: listening(port), 30)
    return project.serve(
        '[servers.git]\ncommand = "mcp-server-git"\n[servers.time]\ncommand = "mcp-server-time"\n'
        f'[servers.sdk]\nurl = "http://127.0.0.1:{port}/mcp"\n{files if FILESYSTEM.exists() else ""}'
    )


def plan(project):
    """Calls, each with a part of its answer."""
    repo, noon = str(project.repo), {"source_timezone": "UTC", "time": "12:00", "target_timezone": "Asia/Tokyo"}
    return [
        ("git_git_status", {"repo_path": repo}, "a.txt"),
        ("git_git_reset", {"repo_path": repo}, "APPROVAL_PENDING"),
        ("time_convert_time", noon, "21:00"),
        ("sdk_get_sum", {"a": 2, "b": 3}, "5"),
        ("sdk_list_names", {"region": "zürich"}, "zürich"),
        ("files_read_text_file", {"path": f"{repo}/a.txt"}, "héllo"),
        ("files_write_file", {"path": f"{repo}/a.txt", "content": "x"}, "APPROVAL_PENDING"),
    ]


@pytest.mark.parametrize("servers", [("git", "time", "sdk"), pytest.param(("files",), marks=needs_node)])
@pytest.mark.parametrize("era", ERAS)
@pytest.mark.slow
async def test_the_python_client(served, era, servers):
    async with served.official_client(era) as client:
        assert client.protocol_version == {"legacy": "2025-11-25", "modern": "2026-07-28"}[era]
        names = {tool.name for tool in (await client.list_tools()).tools}
        for name, arguments, part in plan(served):
            if name.startswith(servers):
                result = await client.call_tool(name, arguments)
                assert name in names and part in result.content[0].text, result
                assert bool(result.is_error) == (part == "APPROVAL_PENDING")


@needs_node
@pytest.mark.slow
def test_the_typescript_client(served):
    calls = json.dumps([call[:2] for call in plan(served)])
    output = subprocess.run(["node", TESTS / "node/client.mjs", served.url, KEY, calls], capture_output=True, text=True)
    assert output.returncode == 0, output.stderr
    answers = json.loads(output.stdout)
    for (name, _, part), result in zip(plan(served), answers["results"], strict=True):
        assert name in {tool["name"] for tool in answers["tools"]} and part in result["content"][0]["text"]


@pytest.mark.parametrize("era", ERAS)
async def test_structured_content_errors_and_progress_from_the_sdks_server(served, era):
    steps = []

    async def heard(progress, total, message):
        steps.append(progress)

    async with served.official_client(era, "/sdk") as client:
        assert (await client.call_tool("get_sum", {"a": 1, "b": 1})).structured_content == {"total": 2}
        assert "valid integer" in (await client.call_tool("get_sum", {"a": "x", "b": 1})).content[0].text
        await client.call_tool("count_slowly", progress_callback=heard)
    assert steps == [1, 2]
