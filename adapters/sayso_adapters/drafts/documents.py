"""Reading an OpenAPI document, in JSON or YAML."""

import json
import re
from pathlib import Path
from typing import Any, ClassVar

import yaml

from sayso.config.source import ConfigError, Problem, read_text

_MOST_BYTES = 64 << 20
_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9]\d*)",
    "float": r"[-+]?(\d*\.\d+|\d+\.)([eE][-+]?\d+)?|[-+]?\d+[eE][-+]?\d+",
    "merge": "<<",
}


class _Loader(yaml.CSafeLoader):
    """OpenAPI is YAML 1.2, in which `no`, `on`, `12:30` and `2027-01-04` are text. PyYAML's own rules are 1.1's."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        None: [(f"tag:yaml.org,2002:{tag}", re.compile(rf"(?:{pattern})\Z")) for tag, pattern in _SCALARS.items()]
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """Keys are text, such as a status that is written without quotes."""
        self.flatten_mapping(node)
        return {str(key.value): self.construct_object(value, deep) for key, value in node.value}


def read_document(path: Path) -> dict[str, Any]:
    text = read_text(path, _MOST_BYTES)
    try:
        document = json.loads(text) if path.suffix.lower() == ".json" else yaml.load(text, _Loader)
    except json.JSONDecodeError as error:
        raise ConfigError(Problem(path, error.lineno, f"not valid JSON: {error.msg}")) from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else None
        raise ConfigError(Problem(path, line, f"not valid YAML: {error.problem}")) from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise ConfigError(Problem(path, None, f"cannot be read: {str(error).splitlines()[0]}")) from None
    if not isinstance(document, dict) or not str(document.get("openapi")).startswith(("3.0", "3.1")):
        older = isinstance(document, dict) and "swagger" in document
        raise ConfigError(
            Problem(path, None, "this is not OpenAPI 3.0 or 3.1" + "; convert it from Swagger 2 first" * older)
        )
    return document
