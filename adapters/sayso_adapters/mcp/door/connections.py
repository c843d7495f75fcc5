"""The ids of legacy clients' MCP sessions.

An id proves by itself whose it is, so an abandoned one costs no memory and a live one survives a restart: most
clients do not recover from being told that their session is gone.
"""

import hmac
import secrets
from collections import OrderedDict
from functools import lru_cache
from hashlib import blake2b

_REMEMBERED_ENDINGS = 10_000


class Connections:
    def __init__(self, secret: str) -> None:
        self._keyed = blake2b(key=secret.encode()[:64], digest_size=16, person=b"mcp-session")
        self._ended: OrderedDict[str, None] = OrderedDict()
        self._verified = lru_cache(maxsize=4096)(self._verify)

    def begin(self, agent: str) -> str:
        name = secrets.token_hex(10)
        return f"{name}.{self._seal(agent, name)}"

    def name(self, agent: str, token: str) -> str | None:
        """The session's name in the log, if this agent was given the token and has not ended it."""
        name = self._verified(agent, token) if len(token) < 100 else None
        return None if name in self._ended else name

    def end(self, name: str) -> None:
        self._ended[name] = None
        if len(self._ended) > _REMEMBERED_ENDINGS:
            self._ended.popitem(last=False)

    def _verify(self, agent: str, token: str) -> str | None:
        name, _, seal = token.partition(".")
        return name if token.isascii() and hmac.compare_digest(seal, self._seal(agent, name)) else None

    def _seal(self, agent: str, name: str) -> str:
        seal = self._keyed.copy()
        seal.update(f"{agent}\n{name}".encode())
        return seal.hexdigest()
