"""What a contract may say. docs/contracts.md and docs/handlers.md describe each key."""

import re
from collections.abc import Callable, Iterable
from typing import Annotated, Any, Self, TypeVar, get_args

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from sayso.config.settings import Duration, HeaderName, HeaderValue, Many, Table, Text, http_url, like
from sayso.ports import Code
from sayso_policies.values import Effect

_T = TypeVar("_T")
_V = TypeVar("_V")
METHODS = ("GET", "POST", "PUT", "PATCH", "DELETE")
PLACEHOLDER = re.compile(r"(?<!\$)\{([^{}]+)\}")

_NUMBER = r"(?:0|[1-9]\d{0,8})"
_LABEL = rf"(?:{_NUMBER}|\d*[A-Za-z-][0-9A-Za-z-]*)"
_OURS = {*get_args(Code), "APPROVAL_REJECTED", "LOOP_DETECTED", "LIMIT_EXCEEDED", "FALLBACK"} - {"INVALID_INPUT"}
_ONLY_FOR = {"headers": ("http",), "send": ("http",), "form": ("http",), "errors": ("http", "tool")}


def _not_ours(code: str) -> str:
    if code in _OURS:
        raise ValueError("is among the codes of Sayso itself, which say whether a call ran; choose another")
    return code


def _described(errors: object) -> object:
    codes = [errors] if isinstance(errors, str) else errors
    return dict.fromkeys(map(str, codes), "") if isinstance(codes, list) else errors


ErrorCode = Annotated[
    str, like(r"[A-Z][A-Z0-9_]{0,63}", 'must be a code such as "NOT_FOUND"'), AfterValidator(_not_ours)
]
Formulas = dict[str, Text]
_Binding = Annotated[
    str,
    like(r"subject\.[^.\s]+|agent\.name|agent\.attrs\.[^.\s]+", "must be subject.NAME, agent.name or agent.attrs.NAME"),
]
_Place = Annotated[
    str,
    like(
        r"body|(query|csv)(:.+)?|header:[A-Za-z0-9_-]+",
        'must be "query", "query:NAME", "csv:NAME", "header:NAME" or "body"',
    ),
]


class HandlerSettings(Table):
    python: Annotated[str, like(r"\w+(\.\w+)*:\w+(\.\w+)*", 'must be "module:function"')] | None = None
    http: str | None = None
    tool: Annotated[str, like(r"[^.\s]+\..+", 'must be "SERVER.TOOL"')] | None = None
    fixed: dict[str, Any] = {}
    args: Formulas = {}
    output: Formulas = {}
    errors: dict[str, ErrorCode] = {}
    headers: dict[HeaderName, HeaderValue] = {}
    send: dict[str, _Place] = {}
    form: bool = False

    @field_validator("http")
    @classmethod
    def _is_request(cls, request: str) -> str:
        method, _, url = request.partition(" ")
        if method not in METHODS or not url.strip():
            raise ValueError('must be a method and an address, such as "POST https://api.example.com/orders/{id}"')
        if "${" not in url and "{" in http_url(url.strip()).split("/")[2]:
            raise ValueError("must not take its host from a field")
        return f"{method} {url.strip()}"

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        kinds = [kind for kind in ("python", "http", "tool") if getattr(self, kind)]
        if len(kinds) != 1:
            raise ValueError('needs one of "python", "http" and "tool"')
        for key in sorted(self.model_fields_set & _ONLY_FOR.keys()):
            if kinds[0] not in _ONLY_FOR[key]:
                raise ValueError(f'has "{kinds[0]}", so "{key}" would do nothing')
        for status in self.errors if self.http else ():
            if not re.fullmatch(r"[345](\d\d|XX)", status.upper()):
                raise ValueError(f'maps "{status}", which is not a failing status such as 404 or 4XX')
        return self


class CheckSettings(Table):
    tool: str
    args: Formulas = {}
    when: str
    within: Duration | None = None


class MigrationSettings(Table):
    to: Text
    input: Formulas = {}
    output: Formulas = {}
    errors: dict[ErrorCode, ErrorCode] = {}


class ContractSettings(Table):
    name: Annotated[
        str, like(r"[A-Za-z][A-Za-z0-9_-]{0,63}", "must be a letter, then up to 63 letters, digits, _ and -")
    ]
    version: Annotated[
        str,
        like(rf"(?a){_NUMBER}(\.{_NUMBER}){{2}}(-{_LABEL}(\.{_LABEL})*)?", 'must be three numbers, such as "1.0.0"'),
    ]
    description: str = ""
    effect: Effect = "unknown"
    input: dict[str, Any]
    output: dict[str, Any]
    errors: Annotated[dict[ErrorCode, str], BeforeValidator(_described)] = {}
    handler: HandlerSettings | None = None
    timeout: Duration = 30.0
    retries: Annotated[int, Field(ge=0, le=10)] = 2
    fallback: dict[str, Any] | None = None
    bind: dict[str, _Binding] = {}
    sensitive: Many[str] = []
    idempotency: Many[str] = []
    idempotent: bool = False
    retryable: Many[str] = []
    postcondition: CheckSettings | None = None
    deprecated: Annotated[str, BeforeValidator(lambda said: "" if said is True else said)] | None = None
    migrate: MigrationSettings | None = None

    @field_validator("deprecated", mode="before")
    @classmethod
    def _false_is_absent(cls, said: object) -> object:
        return None if said is False else said

    @property
    def repeatable(self) -> bool:
        """Whether running it twice does no more than running it once."""
        return self.effect == "read" or self.idempotent


class Mistake(ValueError):
    """Something wrong with a contract, below these keys."""

    def __init__(self, keys: tuple[str | int, ...], text: str) -> None:
        super().__init__(text)
        self.keys, self.text = keys, text
        self.others: list[Mistake] = []


def each(items: Iterable[_T], read: Callable[[_T], _V]) -> list[_V]:
    """Read them all before raising a mistake, so that it can bring the others along."""
    values, mistakes = [], []
    for item in items:
        try:
            values.append(read(item))
        except Mistake as mistake:
            mistakes += [mistake, *mistake.others]
    if mistakes:
        mistakes[0].others = mistakes[1:]
        raise mistakes[0]
    return values
