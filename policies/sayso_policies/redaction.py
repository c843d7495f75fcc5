"""Masking credentials. Configured ones are hidden from everyone; recognisable ones from the log and traces."""

import json
import re
from collections.abc import Callable, Iterable
from functools import cache, cached_property
from urllib.parse import quote

import re2

MASK = "[masked]"

_SECRET_NAME = (
    r"(?i:pass(?:word|wd|phrase)|secret|(?:api|access|secret|private)[_-]?key|"
    r"(?:^|[^a-z]|access|auth|refresh|session|api|bot|id)token|authorization|cookie)"
)
# A cursor is no credential, and an auditor needs it.
_CURSOR = re.compile(r"(?i)(?:page|next|continuation|sync|progress|cursor|pagination)[_-]?token$")
_END = r"""[^\s"'\\&,;]"""
# Group 1 is the part to hide, where there is one.
_RECOGNISABLE = (
    r"-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----(?s:.*?)(?:-----END [A-Z ]*-----|$)",
    r"(?:AKIA|ASIA)[0-9A-Z]{16}",
    r"gh[pousr]_[A-Za-z0-9]{30,}|github_pat_[A-Za-z0-9_]{30,}|glpat-[A-Za-z0-9_-]{20,}",
    r"xox[abeprs]-[A-Za-z0-9-]{10,}|hooks\.slack\.com/services/[A-Za-z0-9/]{20,}",
    r"(?:^|[^A-Za-z0-9]|\\[bfnrt]|\\u....)(sk-[A-Za-z0-9_-]{20,})|[sr]k_(?:live|test)_[A-Za-z0-9]{16,}|whsec_[A-Za-z0-9]{24,}",
    r"AIza[A-Za-z0-9_-]{35}|ya29\.[A-Za-z0-9_-]{20,}",
    r"(?:npm|hf)_[A-Za-z0-9]{30,}|pypi-[A-Za-z0-9_-]{50,}|sayso_[A-Za-z0-9_-]{32,}",
    r"[0-9]{8,10}:AA[A-Za-z0-9_-]{33}",
    r"eyJ[A-Za-z0-9_-]{8,}\.[A-Za-z0-9_-]{8,}\.[A-Za-z0-9_-]{8,}",
    r"(?i:bearer) +([A-Za-z0-9._~+/=-]{16,})|(?i:authorization)\W{1,6}(?i:basic|bearer|token) +([A-Za-z0-9._~+/=-]+)",
    r"""://[^\s:/@"]*:([^\s/@"]+)@""",
    rf"""{_SECRET_NAME}(?:\\?["']\s*[:=]|\s*=|:)\s*\\?["']([^"'\\\n]{{4,}})|{_SECRET_NAME}(?:=|: )({_END}{{6,}})""",
)
# The same, as they look inside JSON text, where slashes and signs may be escaped and a name may be a key.
_HINTS = (
    "-----BEGIN ",
    *_RECOGNISABLE[1:-2],
    r"hooks\.slack\.com",
    r""":\\?/\\?/[^\s:/@"]*:[^\s/@"]+@""",
    r"""(?i:pass(?:word|wd|phrase)|secret|(?:api|access|secret|private)[_-]?key|token|authorization|cookie)"""
    r"""(?:\\*["']|\\u002[27])?(?:\s|\\[ntr])*(?:[:=]|\\u003[dD])""",
)
_STRING = r'"(?:[^"\\]++|\\.)*+"'
_VALUE = rf'(?!""){_STRING}|\d{{4,}}+(?![.eE])|\[\s*+{_STRING}(?:\s*+,\s*+{_STRING})*+\s*+\]'
_MEMBER = re.compile(rf"({_STRING})(?:(\s*+:\s*+)({_VALUE}))?".encode(), re.DOTALL)
_IS_SECRET_NAME = re.compile(rf"{_SECRET_NAME}$")
_PLAIN_RUN = re.compile(r"[A-Za-z0-9_.-]+")


_BYTEWISE = re2.Options()
_BYTEWISE.encoding = re2.Options.Encoding.LATIN1
_BYTEWISE.max_mem = 32 << 20


class _Finder:
    """`occurs` is the cheapest way into RE2, and `pattern` also tells where."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self._source = "|".join(patterns).encode()
        finder = re2.Set.SearchSet(_BYTEWISE)
        finder.Add(self._source)
        finder.Compile()
        self.occurs: Callable[[bytes], object] = finder.Match

    @cached_property
    def pattern(self) -> "re2._Regexp":
        return re2.compile(self._source, _BYTEWISE)


def maskable(secret: str) -> bool:
    """A short word or number also occurs in ordinary text, which masking it would damage."""
    return len(secret) >= (12 if secret.isalpha() or secret.isdigit() else 6)


class Redactor:
    def __init__(self, secrets: Iterable[str] = ()) -> None:
        self.secrets = frozenset(filter(maskable, secrets))
        forms = {form for secret in self.secrets for form in _forms(secret)}
        self._forms = sorted(forms, key=len, reverse=True)
        # JSON writers differ in what they escape, so the quick search is for a part that none of them does.
        needles = {re.escape(max(_PLAIN_RUN.findall(form), key=len, default="")) for form in forms}
        self._hint = _Finder([*_HINTS, *needles])
        self._needle = _Finder(needles) if needles else None

    def text(self, text: str) -> str:
        """Text fit for a log, a trace or a terminal."""
        if not self._hint.occurs(text.encode(errors="surrogatepass")):
            return text
        data = self._configured(text).encode(errors="surrogatepass")
        return _recognisable().sub(_hide, data).decode(errors="surrogatepass")  # type: ignore[no-any-return]

    def for_agent(self, data: bytes) -> bytes:
        """JSON text without the configured credentials, and otherwise byte for byte the same."""
        if self._needle is None or not self._needle.occurs(data):
            return data
        return self._rewrite(data, self._needle, self._configured, by_name=False)

    def for_log(self, data: bytes) -> bytes:
        """JSON text without any credential. It is the same object when there was nothing to hide."""
        return self._rewrite(data, self._hint, self.text, by_name=True) if self._hint.occurs(data) else data

    def _configured(self, text: str) -> str:
        for form in self._forms:
            text = text.replace(form, MASK)
        return text

    def _rewrite(self, data: bytes, hint: "_Finder", mask: Callable[[str], str], by_name: bool) -> bytes:
        """Mask the strings in which `hint` is found, and pass over the rest at RE2's speed."""

        def string(token: bytes) -> bytes:
            text = json.loads(token.decode(errors="replace"), strict=False)
            return token if (masked := mask(text)) == text else json.dumps(masked).encode()

        quotes = data.replace(b"\\\\", b"__").replace(
            b'\\"', b"__"
        )  # Every quote that is left begins or ends a string.
        parts: list[bytes] = []
        done = 0
        while hit := hint.pattern.search(data, done):
            at = hit.start() + 1
            start = quotes.rfind(b'"', done, at) if quotes.count(b'"', done, at) % 2 else quotes.find(b'"', at)
            if start < 0 or not (member := _MEMBER.match(data, start)):
                break
            token, colon, value = member.groups()
            name = token[1:-1][-80:].decode(errors="replace")
            if value and by_name and _IS_SECRET_NAME.search(name) and not _CURSOR.search(name):
                parts += (data[done:start], string(token), colon, f'"{MASK}"'.encode())
                done = member.end()
            else:
                parts += (data[done:start], string(token))
                done = member.end(1)
        masked = b"".join([*parts, data[done:]])
        return data if masked == data else masked


def recognised(text: str) -> list[str]:
    """The recognisable credentials in a text."""
    spans = (found.group(found.lastindex or 0) for found in _recognisable().finditer(text.encode(errors="replace")))
    return [span.decode(errors="replace") for span in spans]


@cache
def _recognisable() -> "re2._Regexp":
    return re2.compile("|".join(_RECOGNISABLE).encode(), _BYTEWISE)


def _forms(secret: str) -> set[str]:
    """A credential as it is, inside a URL, and inside JSON that is itself inside a string."""
    return {secret, quote(secret, safe=""), json.dumps(secret)[1:-1], json.dumps(secret, ensure_ascii=False)[1:-1]}


def _hide(found: "re2._Match") -> bytes:
    start, end = found.span(found.lastindex or 0)
    return bytes(found.string[found.start() : start] + MASK.encode() + found.string[end : found.end()])
