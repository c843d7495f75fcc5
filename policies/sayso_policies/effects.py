"""What a tool does to the world, judged from its annotations and its name."""

import re
from collections.abc import Mapping
from itertools import pairwise
from typing import Any, Literal

from sayso_policies.values import Effect


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_DESTRUCTIVE = _words(
    "clear del delete destroy discard drop erase expunge flush kill nuke overwrite prune purge remove reset revoke rm "
    "rmdir shred shutdown terminate trash truncate uninstall unlink wipe"
)
# The name does not say what these do: the arguments do.
_OPAQUE = _words("apply bash call command eval evaluate exec execute invoke query request run script shell sql")
_WRITE = _words(
    "add append approve archive assign book cancel change checkout close comment commit copy create disable edit "
    "enable fork import insert invite label mark merge mkdir modify move patch pay post publish push put refund "
    "reject rename replace reply restart restore save schedule send set start stop store submit tag transfer update "
    "upload upsert write"
)
_READ = _words(
    "cat count describe diff fetch find get glob grep head inspect list log lookup ls preview read retrieve search "
    "show stat status tree view"
)
# After a reading verb these name the thing that is read: get_commit, list_workflow_run.
_ALSO_NOUNS = _words(
    "archive book call change command comment commit fork import invite label merge patch post query refund reply "
    "request run schedule script store tag transfer"
)
_JOINERS = _words("and or then")
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")


def effect_of_name(name: str) -> Effect:
    words = [word.lower() for word in _WORD.findall(name)]
    if not _DESTRUCTIVE.isdisjoint(words):
        return "destructive"
    verbs: list[str] = []
    for before, word in pairwise(["", *words]):
        is_object = verbs and word in _ALSO_NOUNS and before not in _JOINERS
        if not is_object and (word in _READ or word in _WRITE or word in _OPAQUE):
            verbs.append(word)
    if not verbs or not _OPAQUE.isdisjoint(verbs):
        return "unknown"
    if _READ.issuperset(verbs):
        # An unlisted verb may hide on either side of a joiner: find_and_quarantine.
        sides = [word for pair in pairwise(words) if pair[0] in _JOINERS for word in (words[0], pair[1])]
        return "read" if _READ.issuperset(sides) else "unknown"
    return "write"


def effect_of(name: str, annotations: Mapping[str, Any]) -> tuple[Effect, Literal["annotations", "name"]]:
    """A tool's effect and where it came from. A destructive verb in the name outranks a harmless claim."""
    by_name = effect_of_name(name)
    read_only, destructive = annotations.get("readOnlyHint"), annotations.get("destructiveHint")
    if by_name == "destructive" and destructive is not True:
        return by_name, "name"
    if read_only is True and by_name != "destructive":
        return "read", "annotations"
    if destructive is True:
        return "destructive", "annotations"
    if destructive is False:
        return "write", "annotations"
    if read_only is False and by_name == "read":
        return "unknown", "annotations"
    return by_name, "name"
