"""The lock file: each version that was ever locked, with its hash and what it promised."""

import json
import os
from collections.abc import Iterable, Iterator
from hashlib import sha256
from pathlib import Path

from sayso.config.source import ConfigError, JsonSource, Problem
from sayso.contracts.changes import changes
from sayso.contracts.contract import Contract, Interface, text_of

FORMAT = 1


class Lock:
    def __init__(self, source: JsonSource | None) -> None:
        self.interfaces: dict[str, Interface] = {}  # By `NAME@VERSION`.
        if source is None:
            return
        entries = source.data.get("contracts")
        if source.data.get("format") != FORMAT or not isinstance(entries, dict):
            raise ConfigError(source.problem(("format",), f"this is not a lock file of format {FORMAT}"))
        for key, entry in entries.items():
            interface = entry.get("contract") if isinstance(entry, dict) else None
            if not isinstance(interface, dict) or _entry(interface) != entry or key_of(interface) != key:
                text = f'the entry "{key}" does not match its hash; restore the file'
                raise ConfigError(source.problem(("contracts", key), text))
            self.interfaces[key] = interface

    def __contains__(self, contract: Contract) -> bool:
        return key_of(contract.interface) in self.interfaces

    def changed(self, contracts: Iterable[Contract]) -> Iterator[tuple[Interface, Contract]]:
        """Each contract that is not as it was locked, after what it then promised."""
        for contract in contracts:
            locked = self.interfaces.get(key_of(contract.interface))
            if locked and text_of(locked) != contract.text:
                yield locked, contract

    def broken_by(self, contracts: Iterable[Contract]) -> Iterator[Problem]:
        for locked, contract in self.changed(contracts):
            first = next(iter(changes(locked, contract.interface)), None)
            what = f" ({first.where}: {first.text})" if first else " in how it is written"
            yield contract.problem(("version",), f"{contract} is locked, and has changed{what}; raise its version")

    def write(self, path: Path, more: Iterable[Contract]) -> None:
        interfaces = self.interfaces | {key_of(contract.interface): contract.interface for contract in more}
        whole = {"format": FORMAT, "contracts": {key: _entry(interface) for key, interface in interfaces.items()}}
        draft = path.with_name(f".{path.name}.{os.getpid()}")
        try:
            draft.write_text(json.dumps(whole, indent=1, sort_keys=True, ensure_ascii=False) + "\n", "utf-8")
            draft.replace(path.resolve())
        except OSError as error:
            raise ConfigError(Problem(path, None, f"cannot be written: {error.strerror}")) from None


def key_of(interface: Interface) -> str:
    return f"{interface.get('name')}@{interface.get('version')}"


def _entry(interface: Interface) -> dict[str, object]:
    return {"hash": sha256(text_of(interface)).hexdigest(), "contract": interface}
