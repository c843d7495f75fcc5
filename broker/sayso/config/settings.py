"""What a config may say. docs/config.md describes each key."""

import ipaddress
import re
from datetime import datetime
from typing import Annotated, Any, Literal, Self, TypeVar
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveInt,
    field_validator,
    model_validator,
)

from sayso_policies.values import Autonomy, Effect, Kind, Verdict

_T = TypeVar("_T")
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}


def _seconds(value: object) -> object:
    if not isinstance(value, str):
        return value
    if not (found := re.fullmatch(r"(\d+(?:\.\d+)?) ?(ms|s|m|h|d)", value.strip())):
        raise ValueError('must be a duration such as "30s", "5m" or "2h"')
    return float(found[1]) * _SECONDS[found[2]]


def _bytes(value: object) -> object:
    if not isinstance(value, str):
        return value
    if not (found := re.fullmatch(r"(\d+) ?([KM])iB", value.strip())):
        raise ValueError('must be a number of bytes, or a size such as "64KiB" or "32MiB"')
    return int(found[1]) << {"K": 10, "M": 20}[found[2]]


def _plain(value: object) -> object:
    """In an environment or a command line, `8080` and `true` can only mean their text."""
    return str(value).lower() if isinstance(value, int) else value


def like(pattern: str, rule: str) -> AfterValidator:
    def check(value: str) -> str:
        if not re.fullmatch(pattern, value):
            raise ValueError(rule)
        return value

    return AfterValidator(check)


Many = Annotated[list[_T], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]
Some = Annotated[Many[_T], Field(min_length=1)]
Duration = Annotated[float, BeforeValidator(_seconds), Field(gt=0, le=366 * 86400)]
Text = Annotated[str, BeforeValidator(_plain), like(r"[^\0]*", "must not hold a NUL")]
Name = Annotated[str, like(r"[A-Za-z0-9_-]{1,64}", "may have only letters, digits, _ and -")]
Key = Annotated[str, like(r"[!-~]+", "must be visible ASCII, without spaces, and not empty")]
HeaderName = Annotated[str, like(r"[\w!#$%&'*+.^`|~-]+", "is not a header name")]
HeaderValue = Annotated[Text, like(r"[^\x00-\x08\x0a-\x1f\x7f]*", "must not hold a line break")]
Mode = Literal["enforce", "watch"]


class Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, defer_build=True)


class AgentSettings(Table):
    key: Key | None = None
    autonomy: Autonomy = "bounded"
    attrs: dict[str, Any] = {}
    delegate: Many[str] = []
    mode: Mode | None = None
    versions: dict[str, Text] = {}


class OAuthSettings(Table):
    issuer: str | None = None
    client_id: str | None = None
    client_secret: str | None = None
    client_metadata_url: Annotated[str, like(r"https://[^/]+/.+", "must be an https:// address with a path")] | None = (
        None
    )
    redirect_uri: str | None = None
    scopes: Many[str] | None = None

    @model_validator(mode="after")
    def _client_has_its_issuer(self) -> Self:
        if (self.client_id or self.client_secret) and not (self.client_id and self.issuer):
            raise ValueError('needs "client_id" and "issuer" together, so that a secret goes only where it belongs')
        return self


class ServerSettings(Table):
    command: Text | None = None
    args: list[Text] = []
    env: dict[Annotated[str, like(r"[^=\0]+", "is not a variable name")], Text] = {}
    cwd: Text | None = None
    url: str | None = None
    headers: dict[HeaderName, HeaderValue] = {}
    prefix: Annotated[str, like(r"[A-Za-z0-9_-]*", "may have only letters, digits, _ and -")] | None = None
    share: Literal["session", "agent", "all"] = "session"
    timeout: Duration = 600.0
    strict: bool = False
    oauth: OAuthSettings | None = None

    @property
    def has_own_key(self) -> bool:
        return any(header.lower() == "authorization" for header in self.headers)

    @field_validator("url")
    @classmethod
    def _is_http(cls, url: str) -> str:
        return url if "${" in url else http_url(url)

    @model_validator(mode="after")
    def _one_transport(self) -> Self:
        if bool(self.command) == bool(self.url):
            raise ValueError('needs either "command" or "url"')
        given, others = ("url", {"args", "env", "cwd"}) if self.url else ("command", {"headers", "oauth"})
        if stray := sorted(others & self.model_fields_set):
            raise ValueError(f'has "{given}", so "{stray[0]}" would do nothing')
        return self


def http_url(url: str) -> str:
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url
    except ValueError:
        pass
    raise ValueError("must be an http:// or https:// address")


class ToolSettings(Table):
    effect: Effect | None = None
    kind: Kind | None = None
    labels: Many[str] = []


class RuleSettings(Table):
    name: Annotated[str, like(r"\S.{0,199}", "must be one short line")]
    tools: Some[str] = ["*"]
    agents: Some[str] = ["*"]
    effects: Some[Effect] | None = None
    kinds: Some[Kind] | None = None
    when: str | None = None
    then: Verdict
    reason: str = ""
    mode: Mode = "enforce"

    @model_validator(mode="after")
    def _has_scope(self) -> Self:
        if self.model_fields_set.isdisjoint(("tools", "agents", "effects", "kinds", "when")):
            raise ValueError('does not say which calls it is about; for all of them, write tools = ["*"]')
        return self


class PastSettings(Table):
    labels: Many[str] = []
    called: Many[str] = []
    calls: int | None = None


class Example(Table):
    """One of the `[[tests]]`."""

    name: str | None = None
    tool: str
    args: dict[str, Any] = {}
    agent: str | None = None
    subject: dict[str, str | int | bool] = {}
    session: PastSettings = Field(default_factory=PastSettings)
    headers: dict[str, str] = {}
    now: datetime | None = None
    expect: Verdict
    rule: str | None = None


class PolicyFile(Table):
    rules: list[RuleSettings] = []
    tools: dict[str, ToolSettings] = {}
    tests: list[Example] = []


class TracingSettings(Table):
    endpoint: Annotated[str, AfterValidator(http_url)] | None = None
    protocol: Literal["http/protobuf", "grpc"] | None = None
    headers: dict[HeaderName, HeaderValue] = {}
    payloads: bool = False


class Bounds(Table):
    message_size: Annotated[int, BeforeValidator(_bytes), Field(gt=0, le=512 << 20)] = 32 << 20
    json_depth: Annotated[int, Field(ge=8, le=256)] = 128
    tools: PositiveInt = 10_000
    sessions: PositiveInt = 10_000
    processes: PositiveInt = 64
    handlers: PositiveInt = 64
    session_idle: Duration = 1800.0
    broker_idle: Duration = 600.0


class Settings(PolicyFile):
    listen: str = "127.0.0.1:7297"
    state_dir: Text | None = None
    env_file: str | None = None
    secrets: Many[str] = []
    not_secrets: Many[str] = []
    anonymous: str | None = None
    operator_key: Key | None = None
    hosts: Many[str] = []
    mode: Mode = "enforce"
    policy: Many[Text] = []
    contracts: Many[Text] = []
    agents: dict[Name, AgentSettings] = {}
    servers: dict[Name, ServerSettings] = {}
    tracing: TracingSettings = Field(default_factory=TracingSettings)
    bounds: Bounds = Field(default_factory=Bounds)

    @field_validator("listen")
    @classmethod
    def _is_address(cls, listen: str) -> str:
        found = re.fullmatch(r"(?:[\w.-]+|\[[\da-fA-F:.]+\]):(\d{1,5})", listen)
        if not found or int(found[1]) > 65535:
            raise ValueError('must be a host and a port, such as "127.0.0.1:7297"')
        return listen

    @property
    def address(self) -> tuple[str, int]:
        host, _, port = self.listen.rpartition(":")
        return host.strip("[]"), int(port)


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
