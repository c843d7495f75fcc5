"""The contracts that an agent may call, as an OpenAPI 3.1 document."""

from typing import Any

from sayso import __version__
from sayso.catalog import Catalog
from sayso.contracts import wording
from sayso.contracts.contract import Contract
from sayso.contracts.keywords import Schema, copied, everything
from sayso_adapters.rest.door import DECLARED_ERROR, STATUS

_TEXT = {"type": "string"}
_REQUEST_HEADERS = {
    "Idempotency-Key": "The call runs at most once. A repeat gets the stored answer.",
    "X-Sayso-Subject": "Whom the agent acts for, as a JSON object.",
    "X-Sayso-Session": "One run of the agent, which keeps the major version that it began with.",
}
_RESPONSE_HEADERS = {
    "X-Sayso-Operation": "The id in the log of the call that ran.",
    "X-Sayso-Version": "The version that answered.",
    "X-Sayso-Evidence": "What the postcondition found, as JSON.",
    "X-Sayso-Repeat": "Present if this is the stored answer of an earlier call.",
    "X-Sayso-Fallback": "Present if the tool failed, and this is its declared stand-in.",
    "X-Sayso-Deprecated": "Present if the version is deprecated.",
}
_MISFIT = {"type": "object", "properties": {"field": _TEXT, "problem": _TEXT}, "required": ["field", "problem"]}


def document(catalog: Catalog, agent: str) -> dict[str, Any]:
    paths: dict[str, Any] = {}
    schemas: dict[str, Schema] = {}
    for name in catalog.contracts.versions:
        for contract in reversed(catalog.contracts.allowed(name, agent)):
            if contract.served and catalog.offers(agent, catalog.tool_of(contract)):
                operation = _operation(contract, schemas)
                if contract is catalog.contracts.pick(name, agent):
                    paths[f"/tools/{name}"] = {"post": operation | {"operationId": name}}
                paths[f"/tools/{name}@{contract.spec.version}"] = {"post": operation}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Sayso", "version": __version__},
        "security": [{"key": []}],
        "paths": paths,
        "components": {
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
            "schemas": schemas,
            "parameters": {
                name: {"name": name, "in": "header", "description": text, "schema": _TEXT}
                for name, text in _REQUEST_HEADERS.items()
            },
            "headers": {name: {"description": text, "schema": _TEXT} for name, text in _RESPONSE_HEADERS.items()},
            "responses": {
                str(status): _failure([c for c in STATUS if STATUS[c] == status]) for status in STATUS.values()
            },
        },
    }


def _operation(contract: Contract, schemas: dict[str, Schema]) -> dict[str, Any]:
    spec = contract.spec
    id = f"{spec.name}_{spec.version.replace('.', '_')}"
    input = _component(f"{id}_input", contract.offered.enforced, schemas)
    output = _component(f"{id}_output", contract.published_output, schemas)
    headers = {name: {"$ref": f"#/components/headers/{name}"} for name in _RESPONSE_HEADERS}
    return {
        "operationId": id,
        "description": wording.description(contract),
        "deprecated": spec.deprecated is not None,
        "x-sayso-version": spec.version,
        "x-sayso-effect": spec.effect,
        "parameters": [{"$ref": f"#/components/parameters/{name}"} for name in _REQUEST_HEADERS],
        "requestBody": {"required": True, "content": _json(input)},
        "responses": {
            "200": {"description": "The output.", "headers": headers, "content": _json(output)},
            **({str(DECLARED_ERROR): _failure(list(spec.errors))} if spec.errors else {}),
            **{str(status): {"$ref": f"#/components/responses/{status}"} for status in STATUS.values()},
        },
    }


def _component(name: str, schema: Schema, schemas: dict[str, Schema]) -> Schema:
    """A schema's own references begin at its root, which is now below the document's."""
    place = f"#/components/schemas/{name}"
    schemas[name] = copied(schema)
    for _, part in everything(schemas[name]):
        if "$ref" in part:
            part["$ref"] = place + part["$ref"][1:]
    return {"$ref": place}


def _failure(codes: list[str]) -> dict[str, Any]:
    fields = {"fields": {"type": "array", "items": _MISFIT}} if "INVALID_INPUT" in codes else {}
    properties = {"code": _TEXT | {"enum": codes}, "message": _TEXT, **fields}
    schema = {"type": "object", "properties": properties, "required": ["code", "message"]}
    return {"description": " or ".join(codes), "content": _json(schema)}


def _json(schema: Schema) -> dict[str, Any]:
    return {"application/json": {"schema": schema}}
