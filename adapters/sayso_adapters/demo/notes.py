"""The demo's MCP server: notes, as files in its working folder. It knows nothing of Sayso."""

from pathlib import Path

from mcp.server import MCPServer

server = MCPServer("notes", log_level="WARNING")


@server.tool()
def read_note(name: str) -> str:
    """Read a note."""
    return _note(name).read_text()


@server.tool()
def write_note(name: str, text: str) -> str:
    """Create or replace a note."""
    _note(name).write_text(text)
    return f"wrote {name}"


@server.tool()
def delete_note(name: str) -> str:
    """Delete a note."""
    _note(name).unlink()
    return f"deleted {name}"


def _note(name: str) -> Path:
    return Path(Path(name).name)


if __name__ == "__main__":
    server.run()
