"""A TOML or JSON file, and messages that point into it."""

import json
import os
import re
import tomllib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

Keys = tuple[str | int, ...]
Stamps = dict[Path, tuple[int, int, int] | None]

MAX_BYTES = 16 << 20
_TOKEN = re.compile(
    r'''"""(?:\\.|[^\\])*?"{3,5}|\'\'\'.*?'{3,5}|"(?:\\.|[^"\\])*"|'[^']*'|#[^\n]*|[\[\]{}=\n]''', re.DOTALL
)
_JSON_TOKEN = re.compile(r'("(?:[^"\\]++|\\.)*+")(\s*:)?|[\[\]{},\n]')
_POSITION = re.compile(r"(.*) \(at (?:line (\d+), column \d+|end of document)\)")


@dataclass(frozen=True)
class Problem:
    file: Path
    line: int | None
    text: str
    severity: Literal["error", "warning"] = "error"

    @property
    def place(self) -> str:
        return shown(self.file) + (f":{self.line}" if self.line else "")

    def __str__(self) -> str:
        return f"{self.place}: {'warning: ' if self.severity == 'warning' else ''}{self.text}"


class ConfigError(Exception):
    def __init__(self, *problems: Problem) -> None:
        super().__init__("\n".join(map(str, problems)))
        self.problems = problems


def refuse_errors(problems: Iterable[Problem]) -> None:
    if errors := [problem for problem in problems if problem.severity == "error"]:
        raise ConfigError(*errors)


def shown(path: Path) -> str:
    """A path as its user would type it here."""
    with suppress(ValueError, OSError):
        return str(path.relative_to(os.getcwd()))
    return str(path)


def stamp(path: Path) -> tuple[int, int, int] | None:
    """A value that changes whenever the file does."""
    try:
        stat = path.stat()
    except OSError:
        return None
    return stat.st_ino, stat.st_size, stat.st_ctime_ns


def read_text(path: Path, most: int = MAX_BYTES) -> str:
    """A text file as any editor saves it."""
    try:
        with path.open("rb") as file:
            data = file.read(most + 1)
        if len(data) > most:
            raise ConfigError(Problem(path, None, f"the file is larger than {most >> 20} MiB"))
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n")
    except OSError as error:
        raise ConfigError(Problem(path, None, f"cannot be read: {error.strerror}")) from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(Problem(path, line, "this is not UTF-8; save the file as UTF-8")) from None


class Source:
    def __init__(self, path: Path, text: str) -> None:
        self.path, self.text = path, text
        try:
            self.data = self._parse()
        except (RecursionError, ValueError):
            raise ConfigError(Problem(path, None, "a value is nested too deeply or has too many digits")) from None

    def problem(self, keys: Sequence[str | int], text: str, severity: Literal["error", "warning"] = "error") -> Problem:
        return Problem(self.path, self.line_of(tuple(keys)), text, severity)

    def line_of(self, keys: Keys) -> int | None:
        """The line of these keys, or of the nearest table or key that holds them."""
        return next(filter(None, (self._lines.get(keys[:length]) for length in range(len(keys), 0, -1))), None)

    def _parse(self) -> dict[str, Any]:
        try:
            return tomllib.loads(self.text)
        except tomllib.TOMLDecodeError as error:
            found = _POSITION.fullmatch(str(error))
            cause, line = found.groups() if found else (str(error), None)
            raise ConfigError(self._syntax("TOML", cause, int(line or len(self.text)))) from None

    def _syntax(self, language: str, cause: str, number: int) -> Problem:
        lines = self.text.rstrip("\n").split("\n")
        number = min(number, len(lines))
        line, hint = lines[number - 1], ""
        if re.search("[\u201c\u201d\u2018\u2019]", line):
            hint = '; use straight quotes (")'
        elif "\xa0" in line:
            hint = "; the line has a non-breaking space"
        elif "\\" in line and re.search("scape|hex value", cause):
            hint = "; put text with backslashes in single quotes" if language == "TOML" else "; double each backslash"
        elif language == "JSON" and re.match(r"\s*([\]}]|//|/\*|#)", line):
            hint = "; JSON has no comments, and no comma after a last item"
        return Problem(self.path, number, f"not valid {language}: {cause[:1].lower()}{cause[1:]}{hint}")

    @cached_property
    def _lines(self) -> dict[Keys, int]:
        """Where each table and key begins. No TOML library tells, so the statements are found here."""
        lines: dict[Keys, int] = {}
        arrays: Counter[Keys] = Counter()
        table: Keys = ()
        for line, head, elements in _statements(self.text):
            is_table = head.startswith("[")
            keys: Keys = () if is_table else table
            node = tomllib.loads(head if is_table else f"{head} = 0")
            while isinstance(node, dict) and node:
                ((key, node),) = node.items()
                keys = (*keys, key)
                lines.setdefault(keys, line)
                arrays[keys] += isinstance(node, list)
                if arrays[keys]:
                    keys = (*keys, arrays[keys] - 1)
                    lines.setdefault(keys, line)
            table = keys if is_table else table
            lines.update(((*keys, index), at) for index, at in enumerate(elements))
        return lines


class JsonSource(Source):
    def _parse(self) -> dict[str, Any]:
        try:
            data = json.loads(self.text)
        except json.JSONDecodeError as error:
            raise ConfigError(self._syntax("JSON", error.msg.removesuffix(" at"), error.lineno)) from None
        if not isinstance(data, dict):
            raise ConfigError(Problem(self.path, 1, "the file must hold one JSON object"))
        _ = self._lines
        return data

    @cached_property
    def _lines(self) -> dict[Keys, int]:
        """A key that is given twice is found here too: the parser would keep the last without a word."""
        lines: dict[Keys, int] = {}
        keys: list[str | int] = []
        line = 1
        for token in _JSON_TOKEN.finditer(self.text):
            mark = token[0]
            if token[2]:
                keys[-1] = json.loads(token[1])
                if tuple(keys) in lines:
                    raise ConfigError(Problem(self.path, line, f"the key {token[1][:80]} appears twice"))
                lines[tuple(keys)] = line
            elif mark in ("{", "["):
                keys.append("" if mark == "{" else 0)
            elif mark in ("}", "]"):
                keys.pop()
            elif mark == "," and isinstance(keys[-1], int):
                keys[-1] += 1
            line += mark.count("\n")
        return lines


def _statements(text: str) -> Iterator[tuple[int, str, list[int]]]:
    """Each statement of valid TOML: its line, its table header or key, and the lines of the tables in its array."""
    line, first, start, depth = 1, 1, 0, 0
    key: str | None = None
    elements: list[int] = []
    for token in _TOKEN.finditer(text + "\n"):
        mark = token[0]
        line += mark.count("\n")
        if mark == "=" and key is None:
            key = text[start : token.start()]
        elif mark in ("[", "{"):
            elements += [line] * (mark == "{" and depth == 1)
            depth += 1
        elif mark in ("]", "}"):
            depth -= 1
        elif mark == "\n" and not depth:
            head = (key or text[start : token.start()]).strip()
            if head and not head.startswith("#"):
                yield first, head, elements
            first, start, key, elements = line, token.end(), None, []
