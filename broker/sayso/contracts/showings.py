"""The major version of each contract that a session was shown, which it keeps for as long as that is served."""

import json
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256

from sayso.config.settings import Bounds
from sayso.contracts.registry import Contracts
from sayso_audit.reader import Reader
from sayso_audit.store import Put, Store, StoreUnavailable

_BY_SESSION, _BY_HASH = "shown/", "majors/"
_Key = tuple[str, str | None]  # The agent, and the session's id: none for the implicit one.


@dataclass(frozen=True)
class Majors:
    by_name: Mapping[str, str]

    @cached_property
    def text(self) -> str:
        return json.dumps(self.by_name, sort_keys=True)

    @cached_property
    def hash(self) -> str:
        return sha256(self.text.encode()).hexdigest()[:32]


_NONE = Majors({})


@dataclass
class _Showing:
    majors: Majors
    covers: Contracts  # It has a major for each of these.
    used: float


class Showings:
    """A session with an id keeps its majors in the store. An implicit one ends with the broker, or when it is idle."""

    def __init__(self, store: Store, bounds: Callable[[], Bounds]) -> None:
        self._store, self._bounds = store, bounds
        self._live: dict[_Key, _Showing] = {}
        self._merges: dict[tuple[str, str, bool], Majors] = {}
        self._contracts: Contracts | None = None

    def settled(self, agent: str, viewers: Sequence[str | None], contracts: Contracts) -> Mapping[str, str] | None:
        """A call's majors, where they are at hand."""
        if not viewers:
            return _NONE.by_name
        showing = self._get((agent, viewers[0]))
        return showing.majors.by_name if showing and showing.covers is contracts else None

    async def settle(self, agent: str, viewers: Sequence[str | None], contracts: Contracts) -> Mapping[str, str]:
        """A call's majors. A session that has listed nothing itself goes by what a later one of `viewers` was shown."""
        known = stored = await self._recall(key := (agent, viewers[0]))
        for viewer in viewers[1:]:
            known = await self._recall((agent, viewer)) if known is _NONE else known
        if known is _NONE and viewers[0] is None:
            return known.by_name
        return (await self._keep(key, stored, self._merged(agent, known, contracts, False), contracts)).majors.by_name

    async def show(self, agent: str, viewer: str | None, contracts: Contracts) -> None:
        """For a list. Only now does a session move on from a major that is no longer served."""
        known = await self._recall((agent, viewer))
        await self._keep((agent, viewer), known, self._merged(agent, known, contracts, True), contracts)

    def to_show(self, agent: str, viewer: str | None, contracts: Contracts) -> Majors:
        showing = self._live.get((agent, viewer))
        return self._merged(agent, showing.majors if showing else _NONE, contracts, True)

    def _get(self, key: _Key) -> _Showing | None:
        showing = self._live.get(key)
        if showing and key[1] is None:
            before, showing.used = showing.used, time.monotonic()
            if showing.used - before > self._bounds().session_idle:
                del self._live[key]
                return None
        return showing

    async def _recall(self, key: _Key) -> Majors:
        def read(reader: Reader) -> Majors:
            hash = reader.value(_row(key))
            return Majors(json.loads(reader.value(_BY_HASH + hash) or "{}")) if hash else _NONE

        if showing := self._get(key):
            return showing.majors
        return await self._store.read(read) if key[1] is not None else _NONE

    async def _keep(self, key: _Key, before: Majors, majors: Majors, contracts: Contracts) -> _Showing:
        showing = self._live[key] = _Showing(majors, contracts, time.monotonic())
        if len(self._live) > self._bounds().sessions:
            del self._live[next((old for old in self._live if old[1] is not None), key)]
        if key[1] is not None and majors.hash != before.hash:
            with suppress(StoreUnavailable):  # Calls are refused for as long as that lasts.
                await self._store.commit((), [Put(_row(key), majors.hash), Put(_BY_HASH + majors.hash, majors.text)])
        return showing

    def _merged(self, agent: str, known: Majors, contracts: Contracts, listing: bool) -> Majors:
        if contracts is not self._contracts:
            self._contracts, self._merges = contracts, {}
        if (key := (agent, known.hash, listing)) not in self._merges:
            latest = {name: one.major for name in contracts.versions if (one := contracts.pick(name, agent))}
            kept = {
                name: major
                for name, major in known.by_name.items()
                if not listing or name not in contracts or contracts.pick(name, agent, None, major)
            }
            self._merges[key] = Majors(latest | kept)
        return self._merges[key]


def _row(key: _Key) -> str:
    return _BY_SESSION + sha256(repr(key).encode()).hexdigest()[:32]
