"""The broker: the config and pins in force, and the logged functions that change them."""

import asyncio
import logging
from collections.abc import Callable, Collection, Mapping, Sequence, Set
from contextlib import suppress

from sayso import pins as pinning
from sayso import repeats
from sayso.catalog import Catalog
from sayso.config import last_good, saves
from sayso.config.load import Config, load
from sayso.config.source import ConfigError, Problem, refuse_errors
from sayso.contracts.once import Once
from sayso.contracts.showings import Showings
from sayso.journal import Journal
from sayso.keys import Keys
from sayso.pins import Definition, Pins, ServerPins
from sayso.sessions import Sessions
from sayso.state import StateDir, StateError
from sayso_audit.store import Conflict, Keep, Put, Store, StoreUnavailable
from sayso_policies.redaction import MASK, Redactor, maskable

log = logging.getLogger("sayso")

_GREETINGS = "greeting/"
_FIXED_AT_START = ("listen", "state_dir", "tracing")


class TooManyTools(Exception):
    pass


class Broker:
    """`listeners` are called whenever the config or the catalog has been replaced."""

    def __init__(
        self, config: Config, state: StateDir, store: Store, pins: Pins, stored: Mapping[str, Mapping[str, str]]
    ) -> None:
        self.config, self.state, self.pins = config, state, pins
        self.catalog = Catalog(config, pins)
        self.keys = Keys(config, state)
        self.redactor = Redactor(config.secrets | self.keys.secrets)
        self.journal = Journal(store, lambda: self.redactor)
        self.sessions = Sessions(store, lambda: self.config.settings.bounds, lambda: self.redactor)
        self.repeats = repeats.Repeats(self.keys.signing, stored[repeats.PREFIX])
        self.once = Once(self.keys.signing, store)
        self.showings = Showings(store, lambda: self.config.settings.bounds)
        self.greetings = dict(stored[_GREETINGS])
        self.listeners: list[Callable[[], None]] = []
        self.reload_problems: Sequence[Problem] = config.stands_in_for
        self._changing = asyncio.Lock()
        self._started = False

    @classmethod
    async def open(cls, config: Config, state: StateDir, store: Store) -> "Broker":
        stored = await store.read(lambda reader: {key: reader.state(key) for key in (repeats.PREFIX, _GREETINGS)})
        return cls(config, state, store, await store.read(pinning.read_pins), stored)

    async def start(self) -> None:
        """Put the policy in force, or raise `ConfigError` if it does not fit the tools known so far."""
        refuse_errors(self.catalog.problems)
        if unknown := await self.journal.start(self.repeats):
            log.warning("calls that the last broker left unanswered, now marked unknown: %d", unknown)
        await self._record_policy(self.config, "start")
        self._started = True
        self._warn()

    async def reload(self, by: str = "save") -> Sequence[Problem]:
        """Load the files again and return the warnings. On `ConfigError`, the last good config stays in force.

        An operator's reload is deliberate, so it also takes files that were emptied, cut short or removed.
        """
        async with self._changing:
            try:
                config, catalog, keys = await asyncio.to_thread(self._load, deliberate=by != "save")
                await self._record_policy(config, by)
            except (StoreUnavailable, StateError) as error:
                await self._failed([Problem(self.config.path, None, str(error))], by)
                raise ConfigError(*self.reload_problems) from error
            except ConfigError as error:
                await self._failed(error.problems, by)
                raise
            changed = sorted({name for name, *_ in _served(self.config) ^ _served(config)})
            self.config, self.keys, self.reload_problems = config, keys, ()
            self.conceal(config.secrets | keys.secrets)
            self._install(catalog)
        log.info("reloaded: %d rules, policy %s", len(config.policy.rules), config.policy.hash[:12])
        if changed:
            log.info("contracts that came, went or changed: %s", ", ".join(changed))
        return self._warn()

    async def observe(self, server: str, listing: list[bytes], *, whole: bool, excused: Collection[str] = ()) -> None:
        """Pin the tools that a server lists for the first time, and hold those that it has changed."""
        async with self._changing:
            definitions = [Definition.of(self.redactor.for_agent(text)) for text in listing]
            if server not in self.pins and any(MASK.encode() in definition.text for definition in definitions):
                log.warning('server "%s": a credential in its tools is masked; if it is none, see not_secrets', server)
            others = sum(not name.startswith(f"{server}.") for name in self.catalog.pins)
            if others + len(definitions) > (most := self.config.settings.bounds.tools):
                raise TooManyTools(f"its tools would make more than {most:,}; see bounds.tools")
            await self._repin(
                server, pinning.observe(self.pins.get(server, {}), definitions, whole=whole, excused=excused), "pin", {}
            )

    async def greeted(self, server: str, greeting: bytes) -> None:
        """Keep how a server introduces itself, so that a client need not wait for it at the next start."""
        text = self.redactor.for_agent(greeting).decode(errors="replace")
        if self.greetings.get(server) != text:
            self.greetings[server] = text
            with suppress(StoreUnavailable):
                await self.journal.store.commit((), [Put(_GREETINGS + server, text)])

    def conceal(self, secrets: Set[str]) -> None:
        """Mask these from now on. Old ones stay masked: a server that was started with one may still repeat it."""
        if any(map(maskable, secrets - self.redactor.secrets)):
            self.redactor = Redactor(self.redactor.secrets | secrets)

    async def accept(self, tools: Mapping[str, str], by: str) -> None:
        """Pin the changed definitions of these tools. Each comes with the hash of the one that was reviewed."""
        async with self._changing:
            for name, hash in tools.items():
                pin = self.catalog.pins.get(name)
                if not (pin and pin.changed and pin.changed.hash == hash):
                    raise LookupError(f'"{name}" has no such change waiting; look at it again')
            for server in sorted({name.partition(".")[0] for name in tools}):
                own = {name.removeprefix(f"{server}.") for name in tools if name.startswith(f"{server}.")}
                await self._repin(server, pinning.accept(self.pins[server], own), "accept", {"by": by})

    async def release(self, call: str, by: str, *, force: bool = False) -> None:
        """Free a call's idempotency keys, so that a repeat of it runs. Raises `LookupError` if it holds none."""
        if self.journal.awaits(call):
            raise LookupError(f"the call {call} is still running")
        if isinstance(
            await self.journal.note("release", {"call": call, "by": by}, await self.once.held_by(call, force=force)),
            Conflict,
        ):
            raise LookupError(f"the call {call} holds no idempotency key")

    @property
    def watched(self) -> list[str]:
        return [name for name, agent in self.config.policy.agents.items() if agent.watch]

    def _warn(self) -> Sequence[Problem]:
        warnings = [*self.config.warnings, *self.catalog.problems]
        for problem in warnings:
            log.warning("%s", problem)
        if self.watched:
            log.warning("watch mode: the policy is recorded, not enforced, for %s", ", ".join(self.watched))
        return warnings

    def _load(self, *, deliberate: bool) -> tuple[Config, Catalog, Keys]:
        old, new = self.config, load(self.config.path, background=self.config.background)
        problems = [] if deliberate else list(saves.unfinished(old, new))
        for key in _FIXED_AT_START:
            if getattr(old.settings, key) != getattr(new.settings, key):
                problems.append(new.sources[0].problem((key,), f'a change to "{key}" takes a restart'))
        catalog = Catalog(new, self.pins)
        refuse_errors([*problems, *catalog.problems])
        return new, catalog, Keys(new, self.state)

    async def _failed(self, problems: Sequence[Problem], by: str) -> None:
        if self.config.shelf.code:  # Its handlers may yet import a module, and must get their own.
            self.config.shelf.code.install()
        if list(problems) != list(self.reload_problems) or by != "save":
            self.reload_problems = problems
            for problem in problems:
                log.error("%s", problem)
            log.error("reload failed; the last good config stays in force")
            with suppress(StoreUnavailable):
                await self.journal.note("reload_failed", {"by": by, "problems": [str(p) for p in problems]})

    async def _record_policy(self, config: Config, by: str) -> None:
        last_good.keep(config, self.state)
        hash = config.policy.hash
        body: dict[str, object] = {"policy_hash": hash, "servers": list(config.settings.servers), "by": by}
        documents = [Keep(hash, "policy", config.policy_text)]
        if config.contracts:
            body["contracts"] = {f"{one.spec.name}@{one.spec.version}": one.hash for one in config.contracts}
            documents += [Keep(one.hash, "schema", one.text) for one in config.contracts]
            documents += [Keep(h.hash, "handler", h.text) for one in config.contracts if (h := one.handler)]
        await self.journal.note("policy", body, documents)

    async def _repin(self, server: str, new: ServerPins, kind: str, details: dict[str, str]) -> None:
        old = self.pins.get(server)
        if new == old:
            return
        body, claims = pinning.record(server, old or {}, new)
        await self.journal.note(kind, body | details, claims)
        self.pins, known = {**self.pins, server: new}, set(self.catalog.problems)
        self._install(await asyncio.to_thread(Catalog, self.config, self.pins))
        if changed := [name for name in body["tools"] if new[name].changed and not new[name].gone]:
            log.warning('server "%s" changed %s; calls ask until `sayso tools accept`', server, ", ".join(changed))
        if self._started:  # Until then, `start` reports what is wrong.
            for problem in self.catalog.problems:
                if problem not in known:
                    log.warning("%s", problem)

    def _install(self, catalog: Catalog) -> None:
        self.catalog = catalog
        for listener in self.listeners:
            listener()


def _served(config: Config) -> set[tuple[str, str, str | None]]:
    return {(str(one), one.hash, one.handler.hash if one.handler else None) for one in config.contracts}
