"""Which of a config's values are credentials.

Masking every `${VAR}` would damage results that mention a folder or a project, so it goes by name and place.
"""

import os
import re
from collections.abc import Iterator
from itertools import pairwise
from urllib.parse import parse_qsl, unquote

from sayso.config.settings import Settings
from sayso.config.source import Keys, Source
from sayso.config.variables import Variables
from sayso.contracts.registry import Contracts
from sayso_policies.redaction import recognised

_Place = tuple[Source, Keys]

_SECRET = re.compile(
    r"(?:^|[^a-z])(?:key|pass|pat|pw|auth|sig)(?:$|[^a-z])|apikey|token(?!s|iz)|secret|passw|passphrase|credential|"
    r"authorization|cookie|signature|bearer|webhook"
)
# Names that only speak of a secret, or of a key that opens nothing.
_NO_SECRET = re.compile(
    r"(?:^|[^a-z])(?:path|file|dir|mode|type|method|name|id|user|username|host|endpoint|sock|prefix|version|region|"
    r"accept|language|origin|referer|agent|org|organization|project|tenant|workspace|env|environment|toolsets|"
    r"(?:auth|token)[^a-z]ur[il]|"
    r"(?:sort|project|space|partition|primary|foreign|cache|public|publishable|object|group|row|issue)[^a-z]?key)$"
)
_URL_USER = re.compile(r"https?://([^\s:/@]+)@")
_SCHEME = re.compile(r"(?i)^(?:bearer|basic|token|apikey)\s+")


def credentials(
    settings: Settings, variables: Variables, contracts: Contracts, main: Source
) -> Iterator[tuple[_Place, str]]:
    """Each credential, with where it is given."""
    keys: list[tuple[Keys, str | None]] = [(("operator_key",), settings.operator_key)]
    keys += [(("agents", name, "key"), agent.key) for name, agent in settings.agents.items()]
    keys += [(("secrets",), variables.values.get(name)) for name in settings.secrets]
    yield from (((main, at), secret) for at, secret in keys if secret)
    values = [((main, at), name, value) for at, name, value in _of_config(settings)]
    values += [*_of_variables(variables), *_of_handlers(contracts)]
    plain = {value for _, name, value in values if name in settings.not_secrets}
    for place, name, value in values:
        if value not in plain:
            yield from ((place, secret) for secret in _inside(name, value))


def _of_variables(variables: Variables) -> Iterator[tuple[_Place, str, str]]:
    """Every value that might be a credential, under each name that it goes by."""
    for use in variables.used:
        yield (use.source, use.keys), use.name, use.value
        # Whatever a header is called, a variable is mostly put there to keep its value out of the file.
        if use.keys[-2:-1] == ("headers",) and use.keys[0] != "tests" and not _NO_SECRET.search(_words(use.keys[-1])):
            yield (use.source, use.keys), "authorization", use.value


def _of_handlers(contracts: Contracts) -> Iterator[tuple[_Place, str, str]]:
    for contract in contracts:
        if handler := contract.spec.handler:
            yield (contract.source, ("handler", "http")), "", handler.http or ""
            for table, pairs in (("headers", handler.headers), ("fixed", handler.fixed)):
                texts = ((name, value) for name, value in pairs.items() if isinstance(value, str))
                yield from (((contract.source, ("handler", table, name)), name, value) for name, value in texts)


def _of_config(settings: Settings) -> Iterator[tuple[Keys, str, str]]:
    yield from ((("tracing", "headers", name), name, value) for name, value in settings.tracing.headers.items())
    for owner, server in settings.servers.items():
        for table, pairs in (("env", server.env), ("headers", server.headers)):
            yield from ((("servers", owner, table, name), name, value) for name, value in pairs.items())
        if server.oauth and server.oauth.client_secret:
            yield ("servers", owner, "oauth"), "client_secret", server.oauth.client_secret
        yield ("servers", owner, "url"), "", server.url or ""
        for before, arg in pairwise(["", *server.args]):
            flag = before if before.startswith("-") and "=" not in before and not arg.startswith("-") else ""
            named = re.fullmatch(r"([\w-]+)(?:=|: *(?!//))(.*)", arg) if not _SECRET.search(_words(flag)) else None
            yield ("servers", owner, "args"), *((named[1], named[2]) if named else (flag, arg))


def _inside(name: str, value: str) -> Iterator[str]:
    """The credentials in a value: all of it if its name says so, and any part that looks like one."""
    if value.lower() in ("", "true", "false", "0", "1") or "${" in value:
        return
    is_file = value.startswith(("/", "~/", "./")) and os.path.lexists(os.path.expanduser(value))
    if _SECRET.search(_words(name)) and not (is_file or _NO_SECRET.search(_words(name))):
        yield _SCHEME.sub("", value)
    for part in recognised(value) + _URL_USER.findall(value):
        yield from {part, unquote(part)}
    for key, item in parse_qsl(value.partition("?")[2]) if "://" in value else ():
        yield from _inside(key, item)


def _words(name: object) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", str(name)).lower()
