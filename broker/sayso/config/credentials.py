"""Which of a config's values are credentials.

Masking every `${VAR}` would damage results that mention a folder or a project, so it goes by name and place.
"""

import os
import re
from collections.abc import Iterator, Mapping
from itertools import pairwise
from urllib.parse import parse_qsl, unquote

from sayso.config.settings import Settings
from sayso.config.source import Keys
from sayso.config.variables import Variables

_SECRET = re.compile(
    r"(?:^|[^a-z])(?:key|pass|pat|pw|auth|sig)(?:$|[^a-z])|apikey|token(?!s|iz)|secret|passw|passphrase|credential|"
    r"authorization|cookie|signature|bearer|webhook"
)
_ABOUT_A_SECRET = re.compile(r"[^a-z](?:path|file|dir|mode|type|method|name|id|user|username|host|endpoint|sock)$")
_ADDRESS = re.compile(r"(?:^|[^a-z])(?:auth|token)[^a-z](?:url|uri)$")
_URL_PASSWORD = re.compile(r"://[^\s:/@]*:([^\s/]+)@")
_URL_USER = re.compile(r"https?://([^\s:/@]+)@")
_SCHEME = re.compile(r"(?i)^(?:bearer|basic|token|apikey)\s+")
_PLAIN_HEADERS = {"accept", "accept-language", "content-type", "host", "origin", "referer", "user-agent"}


def credentials(settings: Settings, variables: Variables) -> Iterator[tuple[Keys, str]]:
    """Each credential, with where the config gives it."""
    if settings.operator_key:
        yield ("operator_key",), settings.operator_key
    yield from ((("agents", name, "key"), agent.key) for name, agent in settings.agents.items() if agent.key)
    yield from ((("secrets",), variables.values[name]) for name in settings.secrets if variables.values.get(name))
    for use in variables.used:
        in_header = (
            "headers" in use.keys and "tests" not in use.keys and str(use.keys[-1]).lower() not in _PLAIN_HEADERS
        )
        if in_header and not _ABOUT_A_SECRET.search(str(use.keys[-1]).lower()):
            yield use.keys, _SCHEME.sub("", use.value)
        yield from ((use.keys, value) for value in _named(use.name, use.value))
    yield from _pairs(("tracing", "headers"), settings.tracing.headers)
    for name, server in settings.servers.items():
        yield from _pairs(("servers", name, "env"), server.env)
        yield from _pairs(("servers", name, "headers"), server.headers)
        yield from ((("servers", name, "url"), value) for value in _named("", server.url or ""))
        for before, arg in pairwise(["", *server.args]):
            flag, equals, value = arg.partition("=")
            if not equals or "://" in flag:
                flag, value = before if before.startswith("-") and not arg.startswith("-") else "", arg
                if header := re.fullmatch(r"([\w-]+): *(\S.*)", arg) if "://" not in arg else None:
                    flag, value = header.groups()
            yield from ((("servers", name, "args"), secret) for secret in _named(flag, value))


def _pairs(keys: Keys, values: Mapping[str, str]) -> Iterator[tuple[Keys, str]]:
    for name, value in values.items():
        yield from (((*keys, name), secret) for secret in _named(name, value))


def _named(name: str, value: str) -> Iterator[str]:
    """The credentials in a value: all of it if its name says so, and the secret parts of a URL."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    is_setting = value.lower() in ("", "true", "false", "0", "1") or "${" in value
    if _SECRET.search(name) and not (is_setting or _ABOUT_A_SECRET.search(name) or _ADDRESS.search(name)):
        if not (value.startswith(("/", "~/", "./")) and os.path.lexists(os.path.expanduser(value))):
            yield _SCHEME.sub("", value)
    elif "://" in value:
        for password in _URL_PASSWORD.findall(value) + _URL_USER.findall(value):
            yield from {password, unquote(password)}
        for key, item in parse_qsl(value.partition("?")[2]):
            yield from _named(key, item)
