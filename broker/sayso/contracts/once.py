"""Idempotency keys: the first call takes the key with its intent, and leaves its answer for those that repeat it.

`once/KEY` holds a digest of the arguments and the first call's id. `answer/ID` holds that call's answer, sealed: it is
not masked, since a repeat must get what the first call got.
"""

import asyncio
import base64
import json
import os
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from hashlib import sha256
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec import Struct

from sayso.ports import Fault, Refusal, Status
from sayso_audit.reader import Reader
from sayso_audit.store import Claim, Put, Store, StoreUnavailable, Swap
from sayso_policies.shapes import Shape
from sayso_policies.values import Call

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

    from sayso.contracts.contract import Contract

_KEY, _ANSWER = "once/", "answer/"
_ENDED = "ended/"  # Never set: to clear it wakes the calls that wait.


class Keyed(Struct, frozen=True):
    """A call's keys, and the digest of its arguments."""

    keys: tuple[str, ...]
    digest: str

    def taking(self, call: str) -> list[Claim]:
        return [Swap(_KEY + key, None, f"{self.digest}:{call}") for key in self.keys]

    def freeing(self, call: str) -> list[Claim]:
        return [*(Put(_KEY + key, None) for key in self.keys), Put(_ENDED + call, None)]


class Answer(Struct, frozen=True, omit_defaults=True, gc=False):
    """How a call to a contract's handler ended. `content` is its output, or its declared error with that `code`."""

    version: str
    status: Status
    content: bytes
    fault: Fault | None = None
    code: str | None = None
    refusal: Refusal | None = None
    evidence: bytes | None = None


class Earlier(Struct, frozen=True):
    """The call that took a key. With no `answer`, it is still `running` or its outcome is not known."""

    call: str
    same_arguments: bool
    running: bool
    answer: Answer | None


class Once:
    def __init__(self, secret: str, store: Store) -> None:
        self._secret, self._store = secret.encode(), store

    def keyed(self, call: Call, contract: "Contract", given: str | None) -> Keyed:
        """Keys belong to an agent, a subject and a tool, but to no version, nor to its names for the fields."""
        fields = contract.spec.idempotency
        args = _canonical(call.args, shape := contract.input.shape)
        names: list[object] = [given] * bool(given) + [[args[name] for name in sorted(fields)]] * bool(fields)
        keys = tuple(self._digest(call.agent, call.subject, call.tool, name) for name in names)
        # A later version may add a field with a default, which makes no other call of this one.
        return Keyed(
            keys, self._digest({key: value for key, value in args.items() if shape.defaults.get(key, ...) != value})
        )

    def leaving(self, call: str, answer: Answer | None) -> list[Claim]:
        """With no answer, this only wakes the calls that wait for one."""
        if answer is None:
            return [Put(_ENDED + call, None)]
        nonce = os.urandom(12)
        sealed = nonce + self._cipher.encrypt(nonce, msgspec.msgpack.encode(answer), call.encode())
        return [Put(_ANSWER + call, base64.b64encode(sealed).decode()), Put(_ENDED + call, None)]

    async def earlier(self, key: str, keyed: Keyed, patience: float) -> Earlier | None:
        """The call that holds a key, once it has ended or `patience` has run out. None if the key is free again."""
        first = await self._store.read(lambda reader: self._read(reader, key, keyed))
        if not (first and first.same_arguments and first.running):
            return first
        ended = asyncio.ensure_future(self._store.watch(_ENDED + first.call))
        try:
            again = await self._store.read(lambda reader: self._read(reader, key, keyed))  # It may just have ended.
            if again != first:
                return again
            with suppress(TimeoutError):
                await asyncio.wait_for(ended, patience)
        finally:
            ended.cancel()
        return await self._store.read(lambda reader: self._read(reader, key, keyed))

    async def extend(self, keyed: Keyed, call: str) -> None:
        """Let a repeat's other keys stand for the call that it repeats, where they are free."""
        for claim in keyed.taking(call) if len(keyed.keys) > 1 else ():
            with suppress(StoreUnavailable):
                await self._store.commit((), [claim])

    async def held_by(self, call: str, *, force: bool) -> list[Claim]:
        """The claims that free a call's keys. Raises `LookupError` if it holds none, runs still, or has acted."""

        def read(reader: Reader) -> list[Claim]:
            claims: list[Claim] = [Swap(key, value, None) for key, value in reader.values_ending(_KEY, f":{call}")]
            if not claims or reader.is_open(call):
                raise LookupError(
                    f"the call {call[:40]} {'is still running' if claims else 'holds no idempotency key'}"
                )
            if not force and (answer := self._answer(reader, call)) and answer.status == "ok":
                raise LookupError(
                    f"the call {call} succeeded, and would act a second time; if that is meant, add --force"
                )
            return [*claims, Put(_ANSWER + call, None)]

        return await self._store.read(read)

    def _read(self, reader: Reader, key: str, keyed: Keyed) -> Earlier | None:
        if (held := reader.value(key)) is None:
            return None
        digest, _, call = held.partition(":")
        running = reader.is_open(call)  # Read before the answer, which commits with the outcome.
        answer = self._answer(reader, call) if digest == keyed.digest else None
        return Earlier(call, digest == keyed.digest, running and not answer, answer)

    def _answer(self, reader: Reader, call: str) -> Answer | None:
        if not (sealed := base64.b64decode(reader.value(_ANSWER + call) or "")):
            return None
        return msgspec.msgpack.decode(self._cipher.decrypt(sealed[:12], sealed[12:], call.encode()), type=Answer)

    def _digest(self, *parts: object) -> str:
        return sha256(self._secret + json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]

    @cached_property
    def _cipher(self) -> "AESGCM":
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        return AESGCM(sha256(b"answers\0" + self._secret).digest())


def _canonical(value: Any, shape: Shape) -> Any:
    """One spelling for each value, so that 10.0 for 10, or a UUID in capitals, is no other key."""
    if isinstance(value, dict):
        return {key: _canonical(item, shape.field(key)) for key, item in value.items()}
    if isinstance(value, list):
        return [_canonical(item, shape.items) for item in value]
    if isinstance(value, str) and (formats := shape.said("format")):
        if "uuid" in formats:
            return value.lower()
        with suppress(ValueError):
            if "date-time" in formats:
                return repr(datetime.fromisoformat(value.upper()).timestamp())
    return int(value) if isinstance(value, float) and value.is_integer() else value
