"""MCP's revisions, names and codes.

The SDK has these tables too, but importing any part of it costs most of a second and 30 MB. Tests compare the two.
"""

import base64
import re

from sayso import __version__

LEGACY = ("2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25")
MODERN = ("2026-07-28",)
UNSTATED = "2025-03-26"  # What a request without a version header is taken to speak.

IDENTITY = {"name": "sayso", "version": __version__}

_PREFIX = "io.modelcontextprotocol/"
VERSION = _PREFIX + "protocolVersion"
CAPABILITIES = _PREFIX + "clientCapabilities"
CLIENT_INFO = _PREFIX + "clientInfo"
SERVER_INFO = _PREFIX + "serverInfo"
LOG_LEVEL = _PREFIX + "logLevel"
SUBSCRIPTION = _PREFIX + "subscriptionId"
SESSION = "sayso/session"
SUBJECT = "sayso/subject"
IDEMPOTENCY_KEY = "sayso/idempotency-key"
TRACE_FIELDS = ("traceparent", "tracestate", "baggage")

PARSE_ERROR = -32700
INVALID_REQUEST = -32600
METHOD_NOT_FOUND = -32601
INVALID_PARAMS = -32602
INTERNAL_ERROR = -32603
HEADER_MISMATCH = -32020
MISSING_CAPABILITY = -32021
UNSUPPORTED_VERSION = -32022
RESOURCE_NOT_FOUND = -32002  # This and the next belong to the legacy era alone.
URL_ELICITATION_REQUIRED = -32042
REFUSED = -31000  # Ours, outside the range that JSON-RPC and MCP reserve.

SAMPLING = "sampling/createMessage"
# What a server may ask of a client, and the capability that the client must have declared for it.
QUESTIONS = {SAMPLING: "sampling", "elicitation/create": "elicitation", "roots/list": "roots"}
LEVELS = ("debug", "info", "notice", "warning", "error", "critical", "alert", "emergency")
TOOLS_CHANGED = "notifications/tools/list_changed"
RESOURCE_UPDATED = "notifications/resources/updated"
# Each list's notification: the capability that promises it, and the modern filter that asks for it.
LIST_CHANGES = {
    TOOLS_CHANGED: ("tools", "toolsListChanged"),
    "notifications/prompts/list_changed": ("prompts", "promptsListChanged"),
    "notifications/resources/list_changed": ("resources", "resourcesListChanged"),
}

# The HTTP status of these errors in the modern era, whoever raised them.
MODERN_STATUS = {HEADER_MISMATCH: 400, MISSING_CAPABILITY: 400, UNSUPPORTED_VERSION: 400, METHOD_NOT_FOUND: 404}
# The parameter that the `Mcp-Name` header repeats.
NAMED_BY = {"tools/call": "name", "prompts/get": "name", "resources/read": "uri"}

_WRAPPED = re.compile(r"=\?base64\?(.*)\?=")


def to_header(value: str) -> str:
    if value.isascii() and value.isprintable() and value == value.strip() and not _WRAPPED.fullmatch(value):
        return value
    return _wrap(value)


def header_says(header: str | None, value: str) -> bool:
    return header == _wrap(value) if header and _WRAPPED.fullmatch(header) else header == value


def _wrap(value: str) -> str:
    return f"=?base64?{base64.b64encode(value.encode()).decode()}?="
