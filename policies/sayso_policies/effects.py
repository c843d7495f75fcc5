"""What a tool does to the world, judged from its annotations and its name."""

import re
from collections.abc import Mapping
from itertools import dropwhile, groupby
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
_READ = _words("cat describe fetch find get glob grep inspect lookup ls retrieve search show")
# These read only at the front of a name: deploy_preview and toggle_read do not.
_READ_IF_FIRST = _words("count diff head list preview read stat status tree view")
# After a reading verb these name the thing that is read: get_commit, list_workflow_run.
_ALSO_NOUNS = _words(
    "archive book call change command comment commit fork import invite label merge patch post query refund reply "
    "request run schedule script store tag transfer"
)
_JOINERS = _words("and or then")
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")


def effect_of_name(name: str, server: str = "") -> Effect:
    words = [word.lower() for word in _WORD.findall(name)]
    if not _DESTRUCTIVE.isdisjoint(words):
        return "destructive"
    namespace = {"git", *(word.lower() for word in _WORD.findall(server))} - _WRITE - _OPAQUE
    words = list(dropwhile(namespace.__contains__, words)) or words
    # A name joins its actions with "and", and each must be known: find_and_quarantine is no read.
    actions = [_action(list(group)) for joiner, group in groupby(words, _JOINERS.__contains__) if not joiner]
    if not actions or "unknown" in actions:
        return "unknown"
    return "write" if "write" in actions else "read"


def _action(words: list[str]) -> Effect:
    effect: Effect = "read" if words[0] in _READ_IF_FIRST or words == ["log"] else "unknown"
    for word in words:
        if effect != "unknown" and word in _ALSO_NOUNS:
            continue
        if word in _OPAQUE:
            return "unknown"
        if word in _WRITE or (word in _READ and effect == "unknown"):
            effect = "write" if word in _WRITE else "read"
    return effect


def effect_of(
    name: str, annotations: Mapping[str, Any], server: str = ""
) -> tuple[Effect, Literal["annotations", "name"]]:
    """A tool's effect and where it came from. A destructive verb in the name outranks a harmless claim."""
    by_name = effect_of_name(name, server)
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
