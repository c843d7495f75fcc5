"""Checking arguments and results against a tool's own schemas."""

import json
from collections.abc import Mapping
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jsonschema_rs import Validator

_SHOWN_ERRORS, _SHOWN_CHARACTERS = 10, 200


class Checker:
    """Formats are not checked, as in JSON Schema's own default, and a remote `$ref` is never fetched."""

    def __init__(self, schema: Mapping[str, Any]) -> None:
        self._schema = schema

    def mismatch(self, text: bytes, value: object = None) -> str | None:
        """How JSON text does not fit. `value` is the text parsed, where that is at hand."""
        if (validator := self._validator) is None:
            return "the schema itself is invalid, or refers to another document"
        try:
            if value is not None and validator.is_valid(value):
                return None
        except ValueError:
            pass  # It holds a number that was kept as text.
        try:
            errors = list(islice(validator.iter_errors(json.loads(text.decode(errors="replace"))), _SHOWN_ERRORS))
        except (ValueError, RecursionError):
            return "it holds a value that cannot be checked"
        found = (f"{'.'.join(map(str, error.instance_path)) or 'the object'}: {error.message}" for error in errors)
        return "; ".join(line[:_SHOWN_CHARACTERS] for line in found) or None

    @cached_property
    def _validator(self) -> "Validator | None":
        import jsonschema_rs

        try:
            # With a mask, no message quotes a value, which could be half of a credential once it is cut.
            return jsonschema_rs.validator_for(
                dict(self._schema), validate_formats=False, offline=True, mask="the value"
            )
        except ValueError:
            return None
