"""The files that `sayso contracts new` writes."""

import re

CONFIG = 'contracts = ["contracts/*.toml"]\n'

_CONTRACT = """\
name = "{name}"
version = "{version}"
description = "Greets someone by name."
effect = "read"                         # or "write", "destructive"
errors = ["UNKNOWN_PERSON"]
handler = {{ python = "{module}:run" }}

[input]
person = "string:1..100 # Whom to greet."
language = "enum:en|fr:default=en"

[output]
greeting = "string"
"""
HANDLER = """\
import sayso


def run(person, language):
    if person == "nobody":
        raise sayso.ToolError("UNKNOWN_PERSON", "There is nobody to greet.")
    return {"greeting": f"{'Bonjour' if language == 'fr' else 'Hello'}, {person}."}
"""


def contract(name: str, version: str, module: str) -> str:
    return _CONTRACT.format(name=name, version=version, module=module)


def next_version(text: str, old: str, new: str) -> str:
    """A contract file's text with another version, which is not deprecated."""
    text = re.sub(
        r"""(?m)^[ \t]*(deprecated\s*=\s*(true|"[^"\n]*"|'[^'\n]*')[ \t]*(#.*)?|"deprecated"\s*:.*,)\n""", "", text
    )
    return re.sub(rf"""(\bversion["']?\s*[=:]\s*["']){re.escape(old)}""", rf"\g<1>{new}", text, count=1)
