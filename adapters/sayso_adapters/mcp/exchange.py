"""One client request on its way through Sayso: what the door hands over, and what a server's side hands back."""

from collections.abc import Callable, Mapping

from msgspec import Struct

from sayso.ports import Caller
from sayso_adapters.mcp.wire import Members


class Exchange(Caller):
    """`params` and `meta` are the request's own, as the client wrote them. `send` reaches the client mid-call."""

    def __init__(
        self, params: Members, meta: Members, modern: bool, send: Callable[[bytes], None], headers: Mapping[str, str]
    ) -> None:
        super().__init__(headers)
        self.params, self.meta, self.modern, self.send = params, meta, modern, send


class Framing(Struct, frozen=True):
    """How a server framed a result's content."""

    is_error: bool  # A JSON-RPC error object, not a result.
    typed: bool  # It has the modern era's `resultType`.
