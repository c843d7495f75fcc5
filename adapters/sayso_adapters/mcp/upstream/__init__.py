"""The side of MCP that talks to servers."""
