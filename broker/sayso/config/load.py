"""Loading a config and its policy files into one immutable value."""

import glob
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from hashlib import sha256
from pathlib import Path
from typing import TypeVar

import msgspec

from sayso import __version__
from sayso.config.credentials import credentials
from sayso.config.locate import FILE_NAME, beside, lock_file, state_dir
from sayso.config.settings import AgentSettings, Example, PolicyFile, RuleSettings, Settings, ToolSettings, is_loopback
from sayso.config.source import ConfigError, Keys, Problem, Source, Stamps, read_text, refuse_errors, stamp
from sayso.config.validate import owner, validate
from sayso.config.variables import Variables
from sayso.contracts.registry import Contracts, Shelf, mismatches
from sayso_policies.conditions import BadCondition, Compiler, suggest_or_list
from sayso_policies.redaction import Redactor, maskable
from sayso_policies.rules import Policy, Rule, is_glob
from sayso_policies.values import Agent

_File = TypeVar("_File", bound=PolicyFile)
_DEFAULT_AGENTS = {"local": AgentSettings()}


@dataclass(frozen=True)
class Place:
    source: Source
    keys: Keys

    def problem(self, key: str, text: str, *, warning: bool = False) -> Problem:
        named = owner(self.source, self.keys)
        return self.source.problem((*self.keys, key), f"{named}: {text}", "warning" if warning else "error")


@dataclass(frozen=True)
class Config:
    path: Path
    settings: Settings
    sources: Sequence[Source]
    stamps: Stamps  # Of each file, from before it was read.
    env_file: Path | None
    agents: Mapping[str, AgentSettings]
    policy: Policy
    policy_text: bytes
    rule_places: Mapping[str, Place]
    tools: Sequence[tuple[str, ToolSettings, Place]]
    tests: Sequence[tuple[Example, Place]]
    contracts: Contracts
    shelf: Shelf
    secrets: frozenset[str]
    lacking: Mapping[str, str]  # server: the variable without which it cannot start
    warnings: Sequence[Problem]
    background: bool
    stands_in_for: Sequence[Problem] = ()  # What is wrong with the files, if this is the last good config instead.

    @property
    def state_dir(self) -> Path:
        return state_dir(self.path, self.settings.state_dir)

    @property
    def lock_file(self) -> Path:
        return lock_file(self.path)


@dataclass(frozen=True)
class Texts:
    """What the files of a config once held. The first of `policy` is the config itself."""

    policy: Mapping[Path, str]
    contracts: Mapping[Path, str]


def load(
    path: Path | None,
    *,
    serving: bool = True,
    background: bool = False,
    handlers: bool | None = None,
    drafting: bool = False,
    texts: Texts | None = None,
) -> Config:
    """With no path, the defaults. Only `serving` needs the variables that hold keys.

    A `background` broker has whichever client's environment, so there `env_file` wins. `texts` stand in for the files.
    Python `handlers` are imported when serving, unless that is set. For `drafting`, a locked contract may have changed.
    """
    read: Callable[[Path], str] = read_text if texts is None else texts.policy.__getitem__
    stamps = {path: stamp(path)} if path else {}
    main = Source(path, read(path)) if path else Source(Path(FILE_NAME).absolute(), "")
    variables = Variables.of(main, file_first=background)
    stamps |= {variables.file: stamp(variables.file)} if variables.file else {}
    settings = _validated(Settings, main, variables)
    files: list[tuple[Source, PolicyFile]] = [(main, settings)]
    problems = list(_inconsistencies(settings, main))
    for file in files_of(main.path, settings.policy) if texts is None else list(texts.policy)[1:]:
        stamps[file] = stamp(file)
        try:
            source = Source(file, read(file))
            if not source.text.strip():
                raise ConfigError(Problem(file, None, "the file is empty; if that is meant, put a comment in it"))
            files.append((source, _validated(PolicyFile, source, variables)))
        except ConfigError as error:
            problems += error.problems

    shelf = _contracts(
        settings, main, variables, texts, handlers=serving if handlers is None else handlers, drafting=drafting
    )
    contracts = shelf.contracts
    problems += shelf.problems

    problems += _unset(variables, serving=serving)
    lacking = {str(use.keys[1]): use.name for use in reversed(variables.missing) if use.keys[0] == "servers"}
    found = dict.fromkeys(credentials(settings, variables, contracts, main))
    for source, keys in dict.fromkeys(place for place, secret in found if not maskable(secret)):
        problems.append(source.problem(keys, "this credential is too short and plain to be masked", "warning"))
    secrets = frozenset(secret for _, secret in found if "${" not in secret)

    rules = [(rule, Place(source, ("rules", n))) for source, file in files for n, rule in enumerate(file.rules)]
    tools = [
        (name, tool, Place(source, ("tools", name))) for source, file in files for name, tool in file.tools.items()
    ]
    compiler, redactor = Compiler(), Redactor(secrets)
    compiled = list(_compile(rules, compiler, problems))
    problems = [Problem(p.file, p.line, redactor.text(p.text), p.severity) for p in problems]
    refuse_errors(problems)
    for contract in contracts:
        if contract.handler:  # A credential may have been written into its file.
            contract.handler = replace(contract.handler, text=redactor.for_log(contract.handler.text))

    agents = settings.agents or _DEFAULT_AGENTS
    identities = [
        Agent(name, agent.autonomy, agent.attrs, tuple(agent.delegate), (agent.mode or settings.mode) == "watch")
        for name, agent in agents.items()
    ]
    text = redactor.for_agent(_policy_text(identities, rules, tools))
    return Config(
        path=main.path,
        settings=settings,
        sources=[source for source, _ in files],
        stamps=stamps | shelf.stamps,
        env_file=variables.file,
        agents=agents,
        policy=Policy(identities, compiled, compiler, sha256(text).hexdigest()),
        policy_text=text,
        rule_places={rule.name: place for rule, place in rules},
        tools=tools,
        tests=[(test, Place(source, ("tests", n))) for source, file in files for n, test in enumerate(file.tests)],
        contracts=contracts,
        shelf=shelf,
        secrets=secrets,
        lacking=lacking,
        warnings=problems,
        background=background,
    )


def files_of(config: Path, patterns: Sequence[str]) -> list[Path]:
    files: dict[str, Path] = {os.path.realpath(config): config}
    for pattern in patterns:
        # A config written on Windows separates folders with backslashes.
        pattern = os.path.expanduser(pattern.replace("\\", "/"))
        names = sorted(glob.glob(pattern, root_dir=config.parent, recursive=True)) if is_glob(pattern) else [pattern]
        for name in names:
            files.setdefault(os.path.realpath(beside(config, name)), beside(config, name))
    return list(files.values())[1:]


def _contracts(
    settings: Settings, main: Source, variables: Variables, texts: Texts | None, *, handlers: bool, drafting: bool
) -> Shelf:
    if not settings.contracts:
        return Shelf(problems=list(mismatches(Contracts(), settings, main)))
    from sayso.contracts.loading import Loading

    files, lock = files_of(main.path, settings.contracts), lock_file(main.path)
    loading = Loading(main.path.parent, variables, texts.contracts if texts else None, handlers=handlers)
    if texts:
        files = [
            *(file for file in files if file.suffix == ".py"),
            *(file for file in texts.contracts if file != lock and file.suffix != ".py"),
        ]
    return loading.shelf(files, lock, settings, main, drafting=drafting)


def _unset(variables: Variables, *, serving: bool) -> Iterator[Problem]:
    # Many handlers share a credential, and one warning of it is enough.
    firsts = {use.name: use for use in reversed(variables.missing) if use.keys[0] == "handler"}
    for use in variables.missing:
        if use.keys[0] != "handler" or firsts[use.name] is use:
            is_key = use.keys[0] in ("operator_key", "tracing") or use.keys[::2] == ("agents", "key")
            spared = use.keys[0] in ("servers", "handler") or (is_key and not serving)
            yield use.problem("warning" if spared else "error")


def _validated(model: type[_File], source: Source, variables: Variables) -> _File:
    before = len(variables.missing)
    try:
        return validate(model, variables.expand(source.data, source), source)
    except ConfigError as error:
        # A value that is wrong only because its variable is missing is reported as that.
        causes = {use.problem().line: use.problem() for use in variables.missing[before:]}
        raise ConfigError(*(causes.get(problem.line, problem) for problem in error.problems)) from None


def _inconsistencies(settings: Settings, main: Source) -> Iterator[Problem]:
    agents = settings.agents or _DEFAULT_AGENTS
    if settings.anonymous is not None and settings.anonymous not in agents:
        hint = suggest_or_list(settings.anonymous, agents)
        yield main.problem(("anonymous",), f'"anonymous" names no agent "{settings.anonymous}"{hint}')
    if settings.anonymous is not None and not is_loopback(settings.address[0]):
        yield main.problem(("anonymous",), f'"anonymous" is for loopback only, and "listen" is {settings.listen}')
    holders = {settings.operator_key: "the operator"}
    for name, agent in agents.items():
        if agent.key and holders.setdefault(agent.key, f'agent "{name}"') != f'agent "{name}"':
            yield main.problem(("agents", name, "key"), f'agent "{name}" has the same key as {holders[agent.key]}')
    for pattern in settings.policy:
        if not files_of(main.path, [pattern]):
            yield main.problem(("policy",), f'"{pattern}" matches no policy file', "warning")
    if settings.contracts and not files_of(main.path, settings.contracts):
        yield main.problem(("contracts",), '"contracts" matches no file', "warning")


def _compile(
    rules: Sequence[tuple[RuleSettings, Place]], compiler: Compiler, problems: list[Problem]
) -> Iterator[Rule]:
    firsts: dict[str, Place] = {}
    for rule, place in rules:
        if (first := firsts.setdefault(rule.name, place)) is not place:
            problems.append(place.problem("name", f"the name is taken at {first.problem('name', '').place}"))
        try:
            yield Rule(
                name=rule.name,
                then=rule.then,
                tools=tuple(rule.tools),
                agents=tuple(rule.agents),
                effects=tuple(rule.effects) if rule.effects else None,
                kinds=tuple(rule.kinds) if rule.kinds else None,
                when=None if rule.when is None else compiler.compile(rule.when),
                reason=rule.reason,
                watch=rule.mode == "watch",
            )
        except BadCondition as error:
            problems.append(place.problem("when", f"bad condition: {error}"))


def _policy_text(
    agents: Sequence[Agent],
    rules: Sequence[tuple[RuleSettings, Place]],
    tools: Sequence[tuple[str, ToolSettings, Place]],
) -> bytes:
    """All that decisions depend on, in a form that the order of files and entries does not change."""

    def ordered(entries: Sequence[object]) -> list[msgspec.Raw]:
        return list(map(msgspec.Raw, sorted(msgspec.json.encode(entry, order="deterministic") for entry in entries)))

    return msgspec.json.encode(
        {
            "sayso": __version__,
            "agents": ordered(agents),
            "rules": ordered([rule.model_dump(exclude_defaults=True) for rule, _ in rules]),
            "tools": ordered([{"pattern": name, **tool.model_dump(exclude_defaults=True)} for name, tool, _ in tools]),
        }
    )
