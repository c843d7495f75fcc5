"""The values that cross the spine."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from msgspec import Struct

Verdict = Literal["allow", "ask", "deny"]
Effect = Literal["read", "write", "destructive", "unknown"]
Kind = Literal["shell", "sql", "file", "http", "code", "model", "other"]
Autonomy = Literal["listed", "read-only", "supervised", "bounded"]
Door = Literal["mcp", "http", "hook", "model", "egress"]
Source = Literal["identity", "input", "schema", "contract", "autonomy", "rule", "pin", "repeat", "policy"]

STRICTNESS: Mapping[Verdict, int] = {"allow": 0, "ask": 1, "deny": 2}

EFFECTS: Sequence[Effect] = ("read", "write", "unknown", "destructive")  # The gravest last.


class Agent(Struct, frozen=True):
    """An authenticated caller."""

    name: str
    autonomy: Autonomy = "bounded"
    attrs: dict[str, Any] = {}
    delegate: tuple[str, ...] = ()
    watch: bool = False


class Reason(Struct, frozen=True, omit_defaults=True):
    """One voice in a decision. A watched reason is recorded and changes no answer."""

    source: Source
    name: str
    verdict: Verdict
    text: str = ""
    watch: bool = False
    failed: bool = False  # The rule counts as a match only because its condition had no answer.


class Tool(Struct, frozen=True):
    """What the catalog knows of a tool. `holds` stop its calls whatever their arguments."""

    name: str
    effect: Effect
    effect_source: Literal["config", "contract", "annotations", "name"] = "name"
    kind: Kind = "other"
    labels: tuple[str, ...] = ()
    server: str | None = None
    version: str | None = None
    schema: Mapping[str, Any] | None = None
    schema_hash: str | None = None
    strict: bool = False  # Its schemas are enforced, not only checked.
    holds: tuple[Reason, ...] = ()


class Call(Struct, frozen=True, kw_only=True):
    """One request to run one tool.

    A door gives `tool` as the client spelt it and `input`, the JSON text of the arguments. The pipeline resolves the
    name and derives `args` and `key` from `input`, which is also what a target sends: what was checked is what runs.
    A door that serves only contracts gives the range of versions asked for, which the pipeline resolves too.
    """

    id: str
    agent: str
    door: Door
    tool: str
    input: bytes
    subject: dict[str, Any] = {}
    session: str | None = None
    version: str | None = None
    args: dict[str, Any] = {}
    cwd: str | None = None
    parent: str | None = None
    key: str | None = None
    trace: str | None = None


class Facts(Struct, frozen=True):
    """All that a decision rests on besides the policy and the call. `gathered` answers each `Need`."""

    tool: Tool
    mismatch: str | None = None  # How the arguments do not fit a schema that is not enforced.
    may_have_acted: bool = False
    gathered: Mapping[str, Any] = {}
    behind: tuple[Tool, dict[str, Any]] | None = None  # The server's tool that a contract would call, and with what.


class Need(Struct, frozen=True):
    """The facts, by name, that must be gathered before a decision can be made."""

    names: frozenset[str]


class Finding(Struct, frozen=True):
    """Something seen in the arguments, with a stable name and a risk from 0 to 1."""

    name: str
    risk: float


class Decision(Struct, frozen=True):
    """The strictest verdict among the enforced reasons, with every reason."""

    verdict: Verdict
    reasons: tuple[Reason, ...]
    findings: tuple[Finding, ...] = ()
    loop: Literal["none", "warn", "stop"] = "none"

    @classmethod
    def of(cls, reasons: Iterable[Reason]) -> "Decision":
        every = tuple(reasons)
        verdict: Verdict = "allow"
        for reason in every:
            if not reason.watch and STRICTNESS[reason.verdict] > STRICTNESS[verdict]:
                verdict = reason.verdict
        return cls(verdict, every)

    @property
    def risk(self) -> float:
        return max([finding.risk for finding in self.findings]) if self.findings else 0.0

    @property
    def deciding(self) -> list[Reason]:
        """The reasons that the verdict came from."""
        return [reason for reason in self.reasons if reason.verdict == self.verdict and not reason.watch]
