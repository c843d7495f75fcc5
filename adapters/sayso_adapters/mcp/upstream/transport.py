"""What a link needs from a transport, and the two ways in which a request can fail."""

from collections.abc import Mapping
from typing import Protocol

from sayso_adapters.mcp.framing import Oversize


class Trouble(Exception):
    """The text may reach an agent. `detail` is for the operator alone."""

    def __init__(self, text: str, detail: str = "") -> None:
        super().__init__(text)
        self.detail = detail

    @property
    def in_full(self) -> str:
        return f"{self}: {self.detail}" if self.detail else str(self)


class NotSent(Trouble):
    """The server surely did not act on the request."""


class Expired(NotSent):
    """The server no longer knows our session, and turned the request away unread."""


class Unauthorized(NotSent):
    """The server wants other credentials, whichever era it is spoken to in."""


class WrongTransport(NotSent):
    """The address does not take Streamable HTTP, and may speak the older transport."""


class Lost(Trouble):
    """The request went out, and no answer came."""


class Receiver(Protocol):
    def received(self, data: bytes | Oversize, during: int | None = None) -> None:
        """`during` is the request on whose stream the message came, where the transport knows that."""

    def awaits(self, id: int) -> bool: ...

    def failed(self, id: int, trouble: Trouble) -> None: ...

    def ended(self, trouble: Trouble) -> None: ...


class Transport(Protocol):
    attributes: Mapping[str, str | int]  # For spans.

    @property
    def stateful(self) -> bool:
        """Whether the server can remember anything of this connection."""

    async def open(self, receiver: Receiver) -> None: ...

    def send(self, data: bytes, id: int | None, headers: Mapping[str, str]) -> None:
        """Messages without an id reach the server before any that is sent later. May raise `NotSent`."""

    def listen(self, headers: Mapping[str, str]) -> None:
        """Start to take what a legacy server says outside any request, where that needs asking for."""

    def abandon(self, id: int) -> bool:
        """Stop waiting for an answer. True if that alone tells a modern server to stop."""

    async def close(self) -> None: ...
