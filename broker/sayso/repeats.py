"""Calls that may have acted. For a while, the identical call asks instead of acting twice."""

import json
import time
from collections.abc import Mapping
from hashlib import sha256

import msgspec

from sayso_audit.store import Put
from sayso_policies.values import Call

PREFIX = "unsure/"
WINDOW_SECONDS = 15 * 60


class Repeats:
    def __init__(self, secret: str, stored: Mapping[str, str]) -> None:
        self._keyed = sha256(secret.encode())
        self._until = {key: float(until) for key, until in stored.items()}

    def key(self, call: Call) -> str:
        """The same for a call however it is spaced and ordered. It is keyed, since the arguments are unmasked."""
        identity = (call.agent, call.subject, call.tool, call.version and call.version.partition(".")[0], call.args)
        try:
            text = msgspec.json.encode(identity, enc_hook=str, order="deterministic")
        except UnicodeEncodeError:
            text = json.dumps(identity, sort_keys=True).encode()
        digest = self._keyed.copy()
        digest.update(text)
        return digest.hexdigest()[:32]  # Cut short, it cannot be extended without the secret.

    def may_have_acted(self, key: str | None) -> bool:
        return key in self._until and self._until[key] > time.time()

    def doubt(self, *keys: str) -> list[Put]:
        """Remember a call and its idempotency keys. The claims make that durable, and forget those whose time is up."""
        now = time.time()
        lapsed = [old for old, until in self._until.items() if until <= now]
        for old in lapsed:
            del self._until[old]
        self._until |= dict.fromkeys(keys, now + WINDOW_SECONDS)
        return [
            *(Put(PREFIX + old, None) for old in lapsed),
            *(Put(PREFIX + key, str(self._until[key])) for key in keys),
        ]
