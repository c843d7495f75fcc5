"""Reading a config's contract files, its handlers' code and its lock."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from sayso.api import DECLARATIONS
from sayso.config.settings import Settings
from sayso.config.source import ConfigError, JsonSource, Problem, Source, Stamps, read_text, refuse_errors, stamp
from sayso.config.variables import Variables
from sayso.contracts import building
from sayso.contracts.building import located
from sayso.contracts.code import Code
from sayso.contracts.contract import Contract
from sayso.contracts.declaring import Declared
from sayso.contracts.handling import find_function, handler_of
from sayso.contracts.history import understatements
from sayso.contracts.linking import link
from sayso.contracts.lock import Lock
from sayso.contracts.registry import Contracts, Shelf, mismatches

_PARSERS: Mapping[str, type[Source]] = {".toml": Source, ".json": JsonSource}


@dataclass
class Loading:
    """`texts` stand in for the files. Without `handlers`, no module is imported but those that declare contracts."""

    folder: Path
    variables: Variables
    texts: Mapping[Path, str] | None = None
    handlers: bool = True
    sources: list[Source] = field(default_factory=list)
    stamps: Stamps = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)

    def shelf(
        self, files: Sequence[Path], lock_file: Path, settings: Settings, main: Source, *, drafting: bool
    ) -> Shelf:
        self.stamps[lock_file] = stamp(lock_file)
        lock = None
        try:
            if self.stamps[lock_file] if self.texts is None else lock_file in self.texts:
                self.sources.append(source := JsonSource(lock_file, self._read(lock_file)))
                lock = Lock(source)
            contracts = self.contracts(files, settings)
        except ConfigError as error:
            return Shelf(problems=error.problems)
        self.problems += mismatches(contracts, settings, main)
        if not drafting:
            self.problems += [*(lock.broken_by(contracts) if lock else ()), *understatements(contracts, lock)]
        return Shelf(contracts, lock, self.code, self.sources, self.stamps, self.problems)

    def contracts(self, files: Sequence[Path], settings: Settings | None) -> Contracts:
        """With no `settings`, each file stands alone. Raises `ConfigError` with what is wrong in every file."""
        found: dict[str, Contract] = {}
        for file in files:
            with self._noting():
                for source in self._sources(file):
                    with self._noting():
                        self._add(building.build(source, self.variables), found)
        refuse_errors(self.problems)
        pins = {name: agent.versions for name, agent in settings.agents.items()} if settings else {}
        contracts = Contracts(found.values(), pins)
        if settings:
            self._complete(contracts, settings)
        refuse_errors(self.problems)
        self.stamps |= self.code.stamps
        return contracts

    @cached_property
    def code(self) -> Code:
        kept = {path: text.encode("latin-1") for path, text in (self.texts or {}).items() if path.suffix == ".py"}
        return Code.for_load(self.folder, kept)

    def _read(self, file: Path) -> str:
        return read_text(file) if self.texts is None else self.texts[file]

    def _sources(self, file: Path) -> Sequence[Source]:
        self.stamps[file] = stamp(file)
        if parser := _PARSERS.get(file.suffix.lower()):
            self.sources.append(parser(file, self._read(file)))
            return self.sources[-1:]
        if file.suffix != ".py":
            raise ConfigError(Problem(file, None, "a contract file must end in .toml, .json or .py"))
        try:
            declarations = vars(self.code.file(file)).get(DECLARATIONS, ())
        except ImportError as error:
            raise ConfigError(Problem(file, None, f"cannot be imported: {error}")) from None
        if not declarations:
            self.problems.append(Problem(file, None, "it has no @sayso.contract(...)", "warning"))
        return [Declared(file, declaration) for declaration in declarations]

    def _add(self, contract: Contract, found: dict[str, Contract]) -> None:
        if (first := found.setdefault(str(contract), contract)) is not contract:
            place = first.problem(("version",), "").place
            raise ConfigError(contract.problem(("version",), f"{contract} is also declared at {place}"))

    def _complete(self, contracts: Contracts, settings: Settings) -> None:
        functions = {}
        for contract in contracts:
            with self._noting(), located(contract.source):
                self.problems += link(contract, contracts, settings.servers)
                functions[contract] = find_function(contract, self.code if self.handlers else None)
        for contract, function in functions.items():  # Only now is every folder of code known.
            lacking = next((use.name for use in self.variables.missing if use.source is contract.source), None)
            with self._noting(), located(contract.source):
                if contract.spec.handler:
                    contract.handler = handler_of(contract, function, self.code, lacking)

    @contextmanager
    def _noting(self) -> Iterator[None]:
        try:
            yield
        except ConfigError as error:
            self.problems += [problem for problem in error.problems if problem not in self.problems]
