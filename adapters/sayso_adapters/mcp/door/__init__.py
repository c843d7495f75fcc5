"""The side of MCP that clients talk to."""
