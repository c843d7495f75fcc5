"""A contract for each operation of an OpenAPI 3.0 or 3.1 document."""

import re
from collections.abc import Callable, Iterator
from http import HTTPStatus
from itertools import chain
from typing import Any

from sayso.contracts.keywords import Schema
from sayso.contracts.settings import METHODS, PLACEHOLDER
from sayso_adapters.drafts.draft import Draft, Inexpressible, tool_name
from sayso_adapters.drafts.schemas import Converter
from sayso_policies.effects import effect_of_name
from sayso_policies.shapes import Shape, follow
from sayso_policies.values import Effect

Node = dict[str, Any]

_FORM = "application/x-www-form-urlencoded"
_OTHER_METHODS = ("head", "options", "trace")
_OWN_HEADERS = ("accept", "content-type", "authorization", "idempotency-key")
_NO_ERRORS = ("401", "407", "408", "429")  # They say nothing of the operation, and Sayso has its own answers to them.


class Importer:
    """`prefix` begins each name, and each variable that holds a credential."""

    def __init__(self, document: Node, base: str | None, prefix: str) -> None:
        self._document, self._base, self._prefix = document, base, prefix
        schemes = self._node(self._node(document.get("components")).get("securitySchemes"))
        self._schemes = {
            name: {k: v for k, v in self._node(one).items() if k in ("type", "in", "scheme", "name")}
            for name, one in schemes.items()
        }
        words = prefix or str(self._node(document.get("info")).get("title") or "api")
        self._variable = "_".join(tool_name(words, ()).upper().split("_")[:2])

    def drafts(self, wanted: Callable[[str], bool]) -> Iterator[Draft]:
        names: set[str] = set()
        for name in self._node(self._document.get("webhooks")):
            if wanted(name):
                yield Draft(f"the webhook {name}", notes=["it is a call from the service, not to it"])
        for path, reference in self._node(self._document.get("paths")).items():
            try:
                item = self._node(reference) if path.startswith("/") else {}
            except Inexpressible as error:
                yield Draft(path, notes=[str(error)])
                continue
            for method in [key for key in item if key.upper() in METHODS or key in _OTHER_METHODS]:
                operation = item[method] if isinstance(item[method], dict) else {}
                words = str(operation.get("operationId") or f"{method} {path}")
                draft = Draft(f"{method.upper()} {path}", tool_name(f"{self._prefix} {words}", names))
                names.add(draft.name)
                if wanted(draft.name) or wanted(words):
                    try:
                        self._draft(draft, method.upper(), path, item, operation, effect_of_name(words))
                    except Inexpressible as error:
                        draft.notes = [str(error)]
                    except (AttributeError, TypeError, KeyError):
                        draft.notes = ["it is not valid OpenAPI"]
                    yield draft

    def _draft(self, draft: Draft, method: str, path: str, item: Node, operation: Node, by_name: Effect) -> None:
        if method not in METHODS:
            raise Inexpressible(f"{method} has no result to describe")
        converter = Converter(self._document, "input", draft.note)
        handler: Node = {"http": f"{method} {self._server(operation, item)}{path}"}
        input: Schema = {"type": "object", "properties": {}, "required": []}
        given = map(self._node, (*item.get("parameters", ()), *operation.get("parameters", ())))
        for parameter in {(one["in"], one["name"]): one for one in given}.values():
            self._parameter(parameter, input, handler, converter, draft)
        for name in set(PLACEHOLDER.findall(path)) - input["properties"].keys():
            _add(input, name, {"type": "string"}, True)
        if body := self._node(operation.get("requestBody")):
            self._body(body, method, input, handler, converter, draft)
        # The document is a stranger's, and must not send our variables anywhere.
        if "${" in repr([handler, self._schemes]).replace(self._base or "\0", ""):
            raise Inexpressible('it has "${", which Sayso would take for a variable')
        self._credentials(operation, handler, draft)
        for key in ("callbacks", "links"):
            if operation.get(key) or any(
                self._node(one).get(key) for one in self._node(operation.get("responses")).values()
            ):
                draft.note(f"its {key}")
        errors = self._errors(operation, handler)
        said = (" ".join(str(operation.get(key) or "").split()).rstrip(".") for key in ("summary", "description"))
        keys = {
            "description": " ".join(f"{text}." for text in dict.fromkeys(said) if text),
            "effect": _effect(method, by_name),
            **({"deprecated": True} if operation.get("deprecated") else {}),
            "errors": errors,
        }
        input["required"] = [name for name in input["properties"] if name in input["required"]]
        input = {key: value for key, value in input.items() if value != []}
        draft.finish(keys, converter.rooted(input), self._output(operation, draft), handler)

    def _parameter(self, parameter: Node, input: Schema, handler: Node, converter: Converter, draft: Draft) -> None:
        called, place, needed = str(parameter["name"]), parameter["in"], bool(parameter.get("required"))
        if place == "header" and called.lower() in _OWN_HEADERS:
            return None
        style = parameter.get("style", "form" if place == "query" else "simple")
        schema = converter.convert(parameter.get("schema", {}))
        types = Shape([schema], converter.rooted({})).types
        types = frozenset() if {"object", "string", "boolean"} <= types else types  # It says nothing of its type.
        plain = "object" not in types or style == "deepObject"
        joined = "array" in types and not parameter.get("explode", style == "form")
        if place == "cookie" or "content" in parameter or not plain or style not in ("form", "simple", "deepObject"):
            what = f'the {place} parameter "{called}", whose encoding Sayso does not write'
            if needed:
                raise Inexpressible(f"it needs {what}")
            return draft.note(what)
        name = called if place == "path" else re.sub(r"[^\w.-]+", "_", called.removesuffix("[]")).strip("_")
        name = (
            f"{place}_{name}"
            if name in input["properties"] or (f"{{{name}}}" in handler["http"] and place != "path")
            else name
        )
        described = (
            {"description": " ".join(str(parameter["description"]).split())} if parameter.get("description") else {}
        )
        _add(
            input,
            name,
            described | schema if "description" in schema else schema | described,
            needed or place == "path",
        )
        if place != "path":
            place = "csv" if place == "query" and joined else place
            handler.setdefault("send", {})[name] = (
                place if name == called and place != "header" else f"{place}:{called}"
            )
        return None

    def _body(self, body: Node, method: str, input: Schema, handler: Node, converter: Converter, draft: Draft) -> None:
        content = self._node(body.get("content"))
        forms = [kind for kind in content if kind.partition(";")[0].strip() == _FORM]
        if (kind := next(chain(filter(_is_json, content), forms), None)) is None:
            if body.get("required", True):
                raise Inexpressible(f"its body is {' or '.join(content)}, and Sayso sends JSON or a form")
            return draft.note(f"its optional {' or '.join(content)} body")
        if kind in forms:
            handler["form"] = True
            for name in self._node(self._node(content[kind]).get("encoding")):
                draft.note(f'the encoding of the form field "{name}"')
        elif kind.partition(";")[0] not in ("application/json", "*/*"):
            handler["headers"] = {"Content-Type": kind}
        schema = converter.convert(self._node(content[kind]).get("schema", {}))
        plain = schema.keys() <= {"type", "properties", "required", "description"} and schema.get("type") == "object"
        if (
            plain
            and "properties" in schema
            and method in METHODS[1:4]
            and not schema["properties"].keys() & input["properties"].keys()
        ):
            if schema.get("required") and not body.get("required"):
                draft.note("calls with no body, which the document allows")
            for name, field in schema["properties"].items():
                _add(input, name, field, name in schema.get("required", ()))
        else:
            _add(
                input,
                name := "request_body" if "body" in input["properties"] else "body",
                schema,
                bool(body.get("required")),
            )
            handler.setdefault("send", {})[name] = "body"
        return None

    def _output(self, operation: Node, draft: Draft) -> Schema:
        responses = self._node(operation.get("responses"))
        successes = [self._node(one) for status, one in responses.items() if status.startswith("2")]
        successes = successes or [self._node(responses.get("default"))]
        converter, shapes = Converter(self._document, "output", draft.note), []
        for response in successes:
            content = self._node(response.get("content"))
            if response.get("headers"):
                draft.note(f"the response headers {', '.join(response['headers'])}")
            if kind := next(filter(_is_json, content), None):
                if "text/event-stream" in content:
                    draft.note("its answer as a stream")
                shapes.append(converter.as_output(self._node(content[kind]).get("schema", {})))
            elif any(kind.startswith("text/") or "xml" in kind for kind in content.keys() - {"text/event-stream"}):
                shapes.append({"type": "object", "properties": {"text": {"type": "string"}}})
            elif content:
                raise Inexpressible(f"its answer is {' or '.join(content)}")
            else:
                shapes.append({"type": "object", "properties": {}})
        shapes = [shape for at, shape in enumerate(shapes) if shape not in shapes[:at]]
        return converter.rooted(shapes[0] if len(shapes) == 1 else {"type": "object", "anyOf": shapes})

    def _errors(self, operation: Node, handler: Node) -> dict[str, str]:
        errors, statuses = {}, {status.value: status.name for status in HTTPStatus}
        for status, response in self._node(operation.get("responses")).items():
            if re.fullmatch(r"[34]\d\d", status) and status not in _NO_ERRORS:
                code = handler.setdefault("errors", {})[status] = statuses.get(int(status), f"HTTP_{status}")
                errors[code] = " ".join(str(self._node(response).get("description") or "").split())[:200]
        handler.setdefault("errors", {})["4XX"] = "REJECTED"
        return errors | {"REJECTED": "The service refused the request."}

    def _credentials(self, operation: Node, handler: Node, draft: Draft) -> None:
        choices = operation.get("security", self._document.get("security")) or [{}]
        for name in next(filter(None, choices), {}):
            scheme = self._node(self._schemes.get(name))
            kind, key = (scheme.get("type"), scheme.get("in") or str(scheme.get("scheme")).lower()), scheme.get("name")
            headers = handler.setdefault("headers", {})
            secret = f"${{{self._variable}_{tool_name(name, ()).upper()}_SECRET}}"
            if kind == ("apiKey", "query"):
                handler.setdefault("fixed", {})[key], handler.setdefault("send", {})[key] = secret, "query"
            elif kind[0] == "apiKey":
                headers |= {key: secret} if kind[1] == "header" else {"Cookie": f"{key}={secret}"}
            elif kind in (("http", "basic"), ("http", "bearer")) or kind[0] in ("oauth2", "openIdConnect"):
                headers["Authorization"] = f"{'Basic' if kind[1] == 'basic' else 'Bearer'} {secret}"
                if kind[0] != "http":
                    draft.note(f'signing in with "{name}": its variable must hold a token')
            else:
                draft.note(f'the security scheme "{name}"')

    def _server(self, *holders: Node) -> str:
        servers: list[Node] = next(filter(None, (holder.get("servers") for holder in (*holders, self._document))), [{}])
        values = {name: str(one.get("default")) for name, one in self._node(servers[0].get("variables")).items()}
        url = self._base or PLACEHOLDER.sub(lambda found: values.get(found[1], ""), str(servers[0].get("url", "")))
        if not url.startswith(("http://", "https://", "${")):
            raise Inexpressible("the document does not say where the service is; give --url")
        return url.rstrip("/")

    def _node(self, value: Any) -> Node:
        """An object, or the one that it refers to."""
        for _ in range(20):
            if not (isinstance(value, dict) and isinstance(reference := value.get("$ref"), str)):
                return value if isinstance(value, dict) else {}
            if (value := follow(self._document, reference)) is None:
                raise Inexpressible(f'it refers to "{reference}", which is not in this document')
        raise Inexpressible("its references go round in a circle")


def _add(input: Schema, name: str, field: Schema, needed: bool) -> None:
    input["properties"][name] = field
    input["required"] += [name] * needed


def _is_json(kind: str) -> bool:
    return re.fullmatch(r"application/([\w.-]+\+)?json|\*/\*", kind.partition(";")[0].strip()) is not None


def _effect(method: str, by_name: Effect) -> Effect:
    """A POST may do anything, so it counts as a write only where its name says so."""
    if method == "DELETE" or by_name == "destructive":
        return "destructive"
    return "read" if method == "GET" else "unknown" if method == "POST" and by_name == "unknown" else "write"
