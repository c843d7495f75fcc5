"""What one contract says of others: the version that it migrates to, and the read that checks it."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from sayso.config.source import Keys, Problem
from sayso.contracts.contract import Contract, Migration
from sayso.contracts.fitting import Side
from sayso.contracts.formulas import ANY, Check, Mapper
from sayso.contracts.keywords import copied, mark, secrets_of
from sayso.contracts.registry import Contracts, newest, within
from sayso.contracts.settings import Mistake
from sayso_policies.conditions import suggest_or_list
from sayso_policies.shapes import Shape


def link(contract: Contract, contracts: Contracts, servers: Collection[str]) -> Iterator[Problem]:
    """Yields warnings, and raises the first mistake."""
    spec = contract.spec
    if spec.handler and spec.handler.tool:
        _server(spec.handler.tool, servers, ("handler", "tool"))
    if spec.postcondition:
        contract.postcondition = _postcondition(contract, contracts, servers)
    for name in (name for name, source in spec.bind.items() if source.startswith("subject.")):
        if contract.secret_input and contract.secret_input.child(name).sensitive:
            raise Mistake(("bind", name), "cannot be sensitive, since the log has every subject in full")
    if spec.migrate:
        yield from _migrate(contract, contracts)
    elif not spec.handler:
        yield contract.problem(("name",), f'{contract} has no "handler", so it is not served', warning=True)


def _server(tool: str, servers: Collection[str], keys: Keys) -> None:
    if (server := tool.partition(".")[0]) not in servers:
        raise Mistake(keys, f'names no server "{server}"{suggest_or_list(server, servers)}')


def _postcondition(contract: Contract, contracts: Contracts, servers: Collection[str]) -> Check:
    spec, keys = contract.spec.postcondition, ("postcondition",)
    assert spec
    shapes = {"args": contract.input.shape, "output": contract.output.shape}
    name, _, versions = spec.tool.partition("@")
    if "." in name:
        _server(name, servers, (*keys, "tool"))
        if name in contracts.behind:
            raise Mistake((*keys, "tool"), f'is behind the contract "{contracts.behind[name].spec.name}"; name that')
        return Check.of(spec, None, shapes, (None, ANY), keys)
    known = contracts.versions.get(name, [])
    # A new major of the read must not change what this version means by it.
    if (
        read := newest(within(known, versions) if versions else [one for one in known if one.major == known[0].major])
    ) is None:
        hint = "" if name in contracts else suggest_or_list(name, contracts.versions)
        raise Mistake((*keys, "tool"), f'names no contract "{spec.tool}"{hint}')
    if read.spec.effect != "read" or (contract.served and not read.served):
        raise Mistake((*keys, "tool"), f"must be a read with a handler, and {read} is not")
    try:
        check = Check.of(spec, read.spec.version, shapes, (read.offered.shape, read.output.shape), keys)
    except Mistake as mistake:
        raise Mistake(mistake.keys, f"(for {read}) {mistake.text}") from None
    check = replace(check, binds=tuple(read.spec.bind.values()))
    _supplies(check.args, read.offered, read, (*keys, "args"))
    return check


def _migrate(old: Contract, contracts: Contracts) -> Iterator[Problem]:
    spec = old.spec.migrate
    assert spec
    later = [one for one in contracts.versions[old.spec.name] if one.version > old.version and one.spec.handler]
    if (new := newest(within(later, spec.to))) is None:
        known = suggest_or_list("", [one.spec.version for one in later])
        raise Mistake(("migrate", "to"), f'matches no newer version of "{old.spec.name}" that has a handler{known}')
    input = Mapper(spec.input, "args", {"args": old.input.shape}, new.input.shape, ("migrate", "input"))
    shapes = {"args": old.input.shape, "result": new.output.shape}
    output = Mapper(spec.output, "result", shapes, old.output.shape, ("migrate", "output"))
    _supplies(input, new.offered, new, ("migrate", "input"))
    _supplies(output, old.output, old, ("migrate", "output"))
    for side, before, after, formulas in (
        ("input", old.input, new.input, spec.input),
        ("output", new.output, old.output, spec.output),
    ):
        for name in sorted((before.shape.names & after.shape.names) - formulas.keys()):
            if before.shape.child(name).types.isdisjoint(after.shape.child(name).types):
                raise Mistake(("migrate", side), f'needs a formula for "{name}", which has another type in {new}')
    for code in spec.errors.keys() - new.spec.errors.keys():
        raise Mistake(("migrate", "errors", code), f"is not an error of {new}{suggest_or_list(code, new.spec.errors)}")
    old.migration = Migration(new, input, output, spec.errors)

    # What is sensitive for the handler is so under its old name too, though the old version is locked.
    inputs = {source for name in _secret(new.secret_input) for source in input.sources(name)}
    outputs = {name for name in output.names if output.sources(name) & _secret(new.secret_output)}
    old.secret_input, old.secret_output = _marked(old.input, inputs), _marked(old.output, outputs)
    doubts: Mapping[str, Collection[str]] = {
        f"{new} is not given the field": input.dropped,
        f"{new} can fail with an error that this version lacks:": sorted(
            new.spec.errors.keys() - spec.errors.keys() - old.spec.errors.keys()
        ),
    }
    for text, names in doubts.items():
        yield from (old.problem(("migrate",), f'{text} "{name}"', warning=True) for name in names)


def _supplies(mapper: Mapper, side: Side, owner: Contract, keys: Keys) -> None:
    for name in sorted(filter(side.shape.requires, side.shape.names - mapper.names)):
        raise Mistake(keys, f'needs a formula for "{name}", which {owner} requires')


def _secret(shape: Shape | None) -> set[str]:
    """The fields that are sensitive, or hold one that is."""

    def holds(inner: Shape, depth: int) -> bool:
        below = [*map(inner.child, inner.names), *[inner.items] * (inner.types - {"null"} == {"array"})]
        return inner.sensitive or (depth < 4 and any(holds(one, depth + 1) for one in below))

    return {name for name in shape.names if holds(shape.child(name), 0)} if shape else set()


def _marked(side: Side, names: Collection[str]) -> Shape | None:
    schema = copied(side.declared)
    for name in names:
        mark(schema, [name])
    return secrets_of(schema)
