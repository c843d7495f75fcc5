"""A contract for each of a server's tools."""

from collections.abc import Callable, Iterator

from sayso.catalog import Catalog
from sayso.contracts.keywords import Schema
from sayso.pins import Definition
from sayso_adapters.drafts.draft import Draft, Inexpressible, tool_name
from sayso_adapters.drafts.schemas import Converter

_TEXT = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}


def drafts(catalog: Catalog, server: str, prefix: str, wanted: Callable[[str], bool]) -> Iterator[Draft]:
    names: set[str] = set()
    for tool, pin in catalog.pins.items():
        owner, _, own = tool.partition(".")
        if owner != server:
            continue
        draft = Draft(f"the tool {tool}", tool_name(f"{prefix} {own}" if prefix else catalog.exposed[tool], names))
        names.add(draft.name)
        if not (wanted(draft.name) or wanted(own)):
            continue
        keys = {
            "description": str(pin.pinned.fields.get("description") or "").strip(),
            "effect": catalog.tools[tool].effect,
            "errors": ["TOOL_FAILED"],
        }
        try:
            input = _schema(
                pin.pinned.table("inputSchema") or {}, Converter(pin.pinned.table("inputSchema"), "input", draft.note)
            )
            draft.finish(
                keys,
                {"properties": {}} | input,
                _output(pin.pinned, draft),
                {"tool": tool, "errors": {"*": "TOOL_FAILED"}},
            )
        except Inexpressible as error:
            draft.notes = [str(error)]
        yield draft


def _output(definition: Definition, draft: Draft) -> Schema:
    if (schema := definition.table("outputSchema")) is None:
        draft.note("any content but text, since the tool declares no output")
        return _TEXT
    converter = Converter(schema, "output", draft.note)
    return converter.rooted(converter.as_output(schema))


def _schema(given: object, converter: Converter) -> Schema:
    return converter.rooted(converter.convert(given) | {"type": "object"})
