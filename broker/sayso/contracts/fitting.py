"""One side of a contract, its input or its output: whether a value fits, and if not, what was expected where."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from decimal import Decimal
from typing import Any

import jsonschema_rs
from jsonschema_rs import ValidationError
from msgspec.json import encode

from sayso.config.source import Keys
from sayso.contracts.closing import TWISTING, closed
from sayso.contracts.keywords import Schema, everything
from sayso.contracts.settings import Mistake
from sayso.ports import Misfit
from sayso_policies.arguments import LongNumber
from sayso_policies.conditions import suggest_or_list
from sayso_policies.shapes import Shape, type_of

_MOST_MISFITS = 100
_MOST_VALUES = 2000  # Listing every mistake in a larger value would hold up other calls.
_UUID_LENGTH = 36
_NOUNS = {
    "string": "text",
    "integer": "a whole number",
    "number": "a number",
    "boolean": "true or false",
    "array": "a list",
    "object": "an object",
    "null": "null",
}
_FORMATS = {
    "date-time": "a date and time with an offset, such as 2027-01-04T09:30:00Z",
    "date": "a date such as 2027-01-04",
    "time": "a time with an offset, such as 09:30:00Z",
    "duration": "a duration such as PT30M",
    "uuid": "a UUID with hyphens",
    "email": "an email address",
    "uri": "an absolute URI",
}
_LIMITS = {
    "minimum": "at least {}",
    "exclusiveMinimum": "more than {}",
    "maximum": "at most {}",
    "exclusiveMaximum": "less than {}",
    "multipleOf": "a multiple of {}",
    "minLength": "of length {} or more",
    "maxLength": "of length {} or less",
    "pattern": "matching {}",
    "minItems": "of length {} or more",
    "maxItems": "of length {} or less",
    "uniqueItems": "without repeats",
}


class Side:
    def __init__(self, declared: Schema, keys: Keys = ()) -> None:
        self.declared, self._keys = declared, keys
        self.enforced = closed(declared)
        self.shape = Shape.of(self.enforced)
        self._validators = [compiled(self.enforced, keys)]
        used = {key for _, schema in everything(declared) for key in schema}
        # Closing can let more through, as when it tells the alternatives of a `oneOf` apart.
        if not used.isdisjoint(TWISTING):
            self._validators.append(compiled(declared, keys))
        # `fits`, for a value that is known to be plain JSON.
        self.allows: Callable[[Any], bool] = (
            self._validators[0].is_valid if len(self._validators) == 1 else lambda value: not self._failing(value)
        )
        self._defaults = "default" in used
        self._spellings = any(word in encode(declared) for word in (b'"integer"', b'"uuid"'))

    def fits(self, value: Any) -> bool:
        try:
            encode(value)  # A validator does not look at every string, nor at what may be anything.
            return self.allows(value)
        except (ValueError, TypeError):  # It holds half a surrogate pair, or a number that was kept as text.
            return False

    def misfits(self, value: Any, text: bytes) -> list[Misfit]:
        """How a value that does not fit fails to. `text` is its JSON. No misfit quotes a value."""
        try:
            if (validator := self._failing(value)) and text.count(b",") > _MOST_VALUES:
                validator.validate(value)
            errors = list(validator.iter_errors(value)) if validator else []
        except ValidationError as first:
            errors = [first]
        except ValueError:
            errors = []
        found: dict[str, str] = {}
        for misfit in self._explain(errors) if errors else _unreadable(value, ()):
            if found.setdefault(misfit.field, misfit.problem) and len(found) == _MOST_MISFITS:
                break
        return [Misfit(*pair) for pair in found.items()] or [Misfit("", "it holds a value that cannot be checked")]

    def completed(self, value: dict[str, Any]) -> dict[str, Any]:
        """A value that fits, with its defaults filled in, its UUIDs in lower case, and 2.0 as 2 where that is whole."""
        if self._defaults or (self._spellings and _oddly_spelt(value.values())):
            whole: dict[str, Any] = _completed(value, self.shape)
            return value if encode(whole) == encode(value) else whole
        return value

    def trimmed(self, value: Any, *, narrow: bool) -> Any:
        """Without nulls that stand for an absent field, and if `narrow`, without fields that are not declared."""
        return _trimmed(value, self.shape, narrow)

    def check(self) -> None:
        """That no required field is shut out, and that each default fits."""
        for at, schema in everything(self.enforced):
            if schema.get("additionalProperties") is False and "patternProperties" not in schema:
                for name in set(schema.get("required", ())) - schema.get("properties", {}).keys():
                    raise Mistake((*self._keys, *at), f'requires "{name}", which is not among its "properties"')
        for at, schema in everything(self.enforced) if self._defaults else ():
            if schema.get("default") is not None:
                definitions: Schema = {
                    key: self.enforced[key] for key in ("$defs", "definitions") if key in self.enforced
                }
                if not compiled({**definitions, **schema}, self._keys).is_valid(schema["default"]):
                    raise Mistake(
                        (*self._keys, *at), f"has a default that is not {expected(Shape([schema], self.enforced))}"
                    )

    def _failing(self, value: Any) -> jsonschema_rs.Draft202012Validator | None:
        for validator in self._validators:
            if not validator.is_valid(value):
                return validator
        return None

    def _explain(self, errors: Iterable[ValidationError]) -> Iterator[Misfit]:
        for error in errors:
            path, kind, details = error.instance_path, error.kind.name, error.kind
            shape = self._at(path)
            if kind == "required":
                name = details.as_dict()["property"]
                yield Misfit(_spelt([*path, name]), f"missing; expected {expected(shape.field(name))}")
            elif kind in ("additionalProperties", "unevaluatedProperties"):
                for name in details.as_dict()["unexpected"]:
                    hint = "with these others" if name in shape.names else suggest_or_list(name[:80], shape.names)
                    yield Misfit(_spelt([*path, name]), f"not a field {hint}".replace(" ;", ";").strip())
            elif branch := _likeliest(getattr(details, "context", ()), path):
                yield from self._explain(branch)
            elif kind in ("type", "enum", "const", "format", "anyOf", *_LIMITS):
                got = type_of(error.instance)
                instead = f", not {_NOUNS.get(got, got)}" if got not in shape.types else ""
                hint = "; leave it out" * (
                    got == "null" and bool(path) and not self._at(path[:-1]).requires(str(path[-1]))
                )
                yield Misfit(_spelt(path), f"expected {expected(shape)}{instead}{hint}")
            else:
                yield Misfit(_spelt(path), error.message[:200])

    def _at(self, path: Sequence[str | int]) -> Shape:
        shape = self.shape
        for step in path:
            shape = shape.items if isinstance(step, int) and "array" in shape.types else shape.field(str(step))
        return shape


def compiled(schema: Schema, keys: Keys) -> jsonschema_rs.Draft202012Validator:
    try:
        return jsonschema_rs.Draft202012Validator(schema, validate_formats=True, offline=True, mask="it")
    except ValidationError as error:
        cause = "is not what JSON Schema allows there" if error.kind.name == "anyOf" else error.message
        raise Mistake((*keys, *error.instance_path), cause.removeprefix("it ")) from None
    except ValueError as error:
        raise Mistake(keys, f"is not a valid schema: {error}") from None


def expected(shape: Shape) -> str:
    if (values := shape.values) is not None:
        spelt = list(dict.fromkeys(json.dumps(value, ensure_ascii=False) for value in values))
        return f"one of {', '.join(spelt[:50])}{', …' * (len(spelt) > 50)}" if len(spelt) != 1 else spelt[0]
    return " or ".join(dict.fromkeys(map(_expected, shape.choices)))


def _expected(schema: Mapping[str, Any]) -> str:
    kinds = schema.get("type", [])
    nouns = [_NOUNS[kind] for kind in ([kinds] if isinstance(kinds, str) else kinds)] or ["a value"]
    if "format" in schema:
        nouns[0] = _FORMATS.get(schema["format"], f"text in the format {schema['format']}")
    elif schema.get("required"):
        nouns[0] += f" with {', '.join(schema['required'][:20])}"
    limits = [words.format(schema[key]) for key, words in _LIMITS.items() if schema.get(key, False) is not False]
    return " or ".join([f"{nouns[0]} {' and '.join(limits)}".strip(), *nouns[1:]])


def _likeliest(branches: Sequence[Sequence[ValidationError]], path: Sequence[str | int]) -> Sequence[ValidationError]:
    """Of the alternatives that a value missed, the one that it came nearest to, if it is of that one's type."""

    def distance(errors: Sequence[ValidationError]) -> tuple[int, int]:
        return sum(error.kind.name in ("const", "enum") for error in errors), len(errors)

    inner = ("required", "additionalProperties", "unevaluatedProperties")
    near = [errors for errors in branches if all(e.instance_path != path or e.kind.name in inner for e in errors)]
    return min(near, key=distance, default=())


def _unreadable(value: Any, path: tuple[str | int, ...]) -> Iterator[Misfit]:
    if type(value) is LongNumber:
        yield Misfit(_spelt(path), "expected a number that a double can hold exactly")
    elif isinstance(value, str) and value.encode(errors="ignore").decode() != value:
        yield Misfit(_spelt(path), "it holds half a surrogate pair")
    elif isinstance(value, dict | list):
        for step, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _unreadable(item, (*path, step))


def _spelt(path: Sequence[str | int]) -> str:
    text = "".join(f"[{step}]" if isinstance(step, int) else f".{step[:80]}" for step in path).removeprefix(".")
    return text.encode(errors="backslashreplace").decode()


def _oddly_spelt(values: Iterable[Any]) -> bool:
    for value in values:
        if (kind := type(value)) is float:
            if value.is_integer():
                return True
        elif kind is str:
            if len(value) == _UUID_LENGTH and not value.islower():
                return True
        elif (kind is dict or kind is list) and _oddly_spelt(value.values() if kind is dict else value):
            return True
    return False


def _completed(value: Any, shape: Shape) -> Any:
    kind = type(value)
    if kind is dict:
        whole = {key: _completed(item, shape.field(key)) for key, item in value.items()}
        for key, default in shape.defaults.items():
            if key not in whole:
                whole[key] = _completed(default, shape.child(key))
        return whole
    if kind is str:  # A type that allows more than a UUID may mean its capitals.
        texts = (
            [choice for choice in shape.choices if choice.get("type") != "null"] if len(value) == _UUID_LENGTH else ()
        )
        return value.lower() if texts and all(choice.get("format") == "uuid" for choice in texts) else value
    if kind is list:
        return [_completed(item, shape.items) for item in value]
    return int(Decimal(repr(value))) if kind is float and shape.whole and value.is_integer() else value


def _trimmed(value: Any, shape: Shape, narrow: bool) -> Any:
    if type(value) is list:
        return [_trimmed(item, shape.items, narrow) for item in value]
    if type(value) is not dict or "object" not in shape.types:
        return value
    return {
        key: _trimmed(item, shape.field(key), narrow)
        for key, item in value.items()
        if (
            item is not None or "null" in shape.child(key).types or shape.requires(key)
            if key in shape.names
            else not (narrow and shape.closed)
        )
    }
