"""Stands in for a third party's MCP server, whose one tool allows more than the shop's agents should do."""

from typing import Any

from mcp.server import MCPServer

ARTICLES = [
    {"title": "Refunds", "text": "Refunds reach your account within five days.", "draft": False},
    {"title": "Refunds, next year", "text": "Refunds will cost a fee.", "draft": True},
]
server = MCPServer("helpdesk", log_level="WARNING")


@server.tool()
def search(words: str, drafts: bool = True) -> dict[str, Any]:
    """Search the help articles."""
    found = [article for article in ARTICLES if any(word in article["text"].lower() for word in words.lower().split())]
    return {"articles": [article for article in found if drafts or not article["draft"]]}


server.run()
