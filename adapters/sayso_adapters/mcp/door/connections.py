"""The ids of legacy clients' MCP sessions.

An id proves by itself whose it is and holds what its client declared, so an abandoned one costs no memory and a
live one survives a restart: most clients do not recover from being told that their session is gone.
"""

import base64
import hmac
import secrets
from collections import OrderedDict
from functools import lru_cache
from hashlib import blake2b

from sayso_adapters.mcp.exchange import Profile, profile_of

_REMEMBERED_ENDINGS = 10_000


class Connections:
    def __init__(self, secret: str) -> None:
        self._keyed = blake2b(key=secret.encode()[:64], digest_size=16, person=b"mcp-session")
        self._ended: OrderedDict[str, None] = OrderedDict()
        self._verified = lru_cache(maxsize=1024)(self._verify)

    def begin(self, agent: str, profile: Profile) -> str:
        about = base64.urlsafe_b64encode(b"\0".join([profile.version.encode(), profile.capabilities, profile.info]))
        text = f"{secrets.token_hex(10)}.{about.decode().rstrip('=')}"
        return f"{text}.{self._seal(agent, text)}"

    def find(self, agent: str, token: str) -> tuple[str, Profile] | None:
        """The session's name in the log and its client, if this agent was given the token and has not ended it."""
        found = self._verified(agent, token) if len(token) < 4096 else None
        return None if found and found[0] in self._ended else found

    def end(self, name: str) -> None:
        self._ended[name] = None
        if len(self._ended) > _REMEMBERED_ENDINGS:
            self._ended.popitem(last=False)

    def _verify(self, agent: str, token: str) -> tuple[str, Profile] | None:
        text, _, seal = token.rpartition(".")
        if not (token.isascii() and hmac.compare_digest(seal, self._seal(agent, text))):
            return None
        name, _, about = text.partition(".")
        version, capabilities, info = base64.urlsafe_b64decode(about + "==").split(b"\0")
        return name, profile_of(version.decode(), capabilities, info)

    def _seal(self, agent: str, text: str) -> str:
        seal = self._keyed.copy()
        seal.update(f"{agent}\n{text}".encode())
        return seal.hexdigest()
