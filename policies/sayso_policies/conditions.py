"""CEL conditions: compiled once, then evaluated to true, false or a failure."""

import difflib
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from cel_expr_python import cel
from cel_expr_python.ext import ext_math, ext_optional, ext_strings
from google.protobuf.message import DecodeError
from msgspec import Struct

from sayso_policies.syntax import Const, Has, Node, Op, Path, Ref, spell, tree_of, walk

_TEXT, _INT, _OBJECT = cel.Type.STRING, cel.Type.INT, cel.Type.Map(cel.Type.STRING, cel.Type.DYN)

# Known from the call, its tool and its agent.
GIVEN = {
    "tool": _TEXT,
    "version": _TEXT,
    "args": _OBJECT,
    "effect": _TEXT,
    "kind": _TEXT,
    "agent.name": _TEXT,
    "agent.attrs": _OBJECT,
    "subject": _OBJECT,
    "request.door": _TEXT,
    "request.size": _INT,
}
# Fetched by the broker when a condition in scope reads them, and logged with the call.
GATHERED = {
    "session.labels": cel.Type.List(_TEXT),
    "session.calls": _INT,
    "session.called": cel.Type.List(_TEXT),
    "request.headers": cel.Type.Map(_TEXT, _TEXT),
    "now": cel.Type.TIMESTAMP,
}
_VARIABLES = GIVEN | GATHERED

_FUNCTIONS = ("has", "size", "contains", "startsWith", "endsWith", "matches", "lowerAscii", "exists", "all", "double")
_SLIPS = {
    r"\b(and|or|not)\b ": "write &&, || and ! for and, or and not",
    r"[^=!<>]=[^=]": "compare with ==",
    "escape sequence": "write a pattern as a raw string: r'\\.env$'",
}
_COMPILE_ERROR = re.compile(r"<input>:\d+:\d+: (.*?)(?: \(in container ''\))?$", re.MULTILINE)
_UNDECLARED = re.compile(r"undeclared reference to '(.*?)'")
_OVERLOAD = re.compile(r"found no matching overload for '[_@]?(.*?)_?' applied to '(.*)'")
_STATUS = re.compile(r"^[A-Z_]+: | \[[A-Z_]+\]$")


class BadCondition(ValueError):
    """The text is not a condition."""


class Failure(Struct, frozen=True):
    """Why a condition has no answer."""

    text: str


class Condition:
    def __init__(self, source: str, program: cel.Expression, variables: Collection[str]) -> None:
        self.source = source
        self.tree: Node = tree_of(program.serialize())
        self.reads: frozenset[Path] = frozenset(
            node.path for node in walk(self.tree) if isinstance(node, Ref | Has) and node.path[0] in variables
        )
        self.arguments = sorted((path for path in self.reads if path[0] == "args"), key=spell)
        names = [path[1] if len(path) > 1 else None for path in self.arguments]
        # None when the condition takes `args` as a whole.
        self.argument_names = None if None in names else {name for name in names if name is not None}
        self._program = program

    def evaluate(self, variables: Mapping[str, Any]) -> bool | Failure:
        try:
            value = self._program.eval(data=variables)
            answer = value.value()
        except Exception as error:  # noqa: BLE001  The boundary with CEL's runtime: any fault fails the condition.
            return Failure(_STATUS.sub("", str(error)))
        if answer is True or answer is False:
            return answer
        if value.type() == cel.Type.ERROR:
            return Failure(_STATUS.sub("", answer)[:200])
        return Failure("its value is neither true nor false")

    def value(self, variables: Mapping[str, Any]) -> Any:
        """The value of a formula, or a `Failure`."""
        try:
            value = self._program.eval(data=variables)
            plain = value.plain_value()
        except Exception as error:  # noqa: BLE001  The boundary with CEL's runtime.
            return Failure(_STATUS.sub("", str(error)))
        return Failure(_STATUS.sub("", plain)[:200]) if value.type() == cel.Type.ERROR else plain


class Compiler:
    """One for each policy, so that loading a new policy shares nothing with the one in use."""

    def __init__(self, objects: Collection[str] = ()) -> None:
        """`objects` name the variables, if they are not a policy's."""
        self._variables = dict.fromkeys(objects, _OBJECT) or _VARIABLES
        extensions = [ext_strings.ExtStrings(), ext_optional.ExtOptional(), *[ext_math.ExtMath()] * bool(objects)]
        self._env = cel.NewEnv(variables=self._variables, extensions=extensions)

    def compile(self, source: str, *, formula: bool = False) -> Condition:
        """A `formula` may have any type."""
        try:
            program = self._env.compile(source)
        except RuntimeError as error:
            raise BadCondition(_explain(str(error), source, self._variables)) from None
        if not formula and program.return_type() not in (cel.Type.BOOL, cel.Type.DYN):
            raise BadCondition(f"it must be true or false, but is of type {program.return_type().name().lower()}")
        try:
            condition = Condition(source, program, self._variables)
        except DecodeError:
            raise BadCondition("it is nested too deeply") from None
        for node in walk(condition.tree):
            match node:
                case Op(name, (_, Const(str(zone)))) if name.startswith("get"):
                    probe = self._env.compile("timestamp(0).getHours(args.zone)").eval(data={"args": {"zone": zone}})
                    if probe.type() == cel.Type.ERROR:
                        raise BadCondition(f'"{zone}" is not a time zone')
        return condition

    def any_of(self, conditions: Sequence[Condition]) -> Condition:
        """One condition that is false only when all of these are."""
        return self.compile("||".join(f"({condition.source}\n)" for condition in conditions))


def suggest(word: str, known: Iterable[str]) -> str:
    """The `; did you mean …?` that ends a message, or nothing."""
    close = difflib.get_close_matches(word, sorted(known), n=1)
    return f'; did you mean "{close[0]}"?' if close else ""


def suggest_or_list(word: str, known: Collection[str]) -> str:
    return suggest(word, known) or (f"; there are: {', '.join(sorted(known)[:20])}" if known else "")


def _explain(error: str, source: str, variables: Collection[str]) -> str:
    found = _COMPILE_ERROR.search(error)
    message = found[1] if found else _STATUS.sub("", error.splitlines()[0])
    if name := _UNDECLARED.fullmatch(message):
        if f"{name[1]}(" in source:
            meant = {"len": "size", "length": "size", "includes": "contains", "lower": "lowerAscii"}.get(
                name[1], name[1]
            )
            return f'there is no function "{name[1]}"{suggest_or_list(meant, _FUNCTIONS)}'
        hint = suggest(name[1].partition(".")[0], {"args", "subject"}.intersection(variables))
        return f'"{name[1]}" is not a variable{hint or suggest_or_list(name[1], variables)}'
    if overload := _OVERLOAD.fullmatch(message):
        hint = "; write whole numbers as 100.0 beside fractions" * (overload[2] in ("(double, int)", "(int, double)"))
        return f'"{overload[1]}" does not apply to {overload[2]}{hint}'
    bare = re.sub(r"\"[^\"]*\"|'[^']*'", "''", source)
    slip = next((advice for pattern, advice in _SLIPS.items() if re.search(pattern, f"{bare} {message}")), None)
    return f"{message}; {slip}" if slip else message
