"""MCP, relayed as JSON: the door that clients call, and the servers that run their calls."""
