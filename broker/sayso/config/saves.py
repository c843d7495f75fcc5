"""Noticing that a config's files were saved, and that a save is not whole."""

import fcntl
import signal
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from sayso.config.load import Config, files_of
from sayso.config.source import Problem, Stamps, stamp

_IF_MEANT = "if that is meant, run `sayso reload`"


def stamps(config: Config, faulty: Iterable[Path]) -> Stamps:
    """Polling these also sees what file events miss: swapped links, container mounts and network drives.

    `faulty` are the files of a failed reload, which the config in force may not know.
    """
    matching = files_of(config.path, [*config.settings.policy, *config.settings.contracts])
    return {file: stamp(file) for file in (*config.stamps, *matching, *faulty)}


def unfinished(old: Config, new: Config) -> Iterator[Problem]:
    """Signs that files which parse are still not what their author meant to leave."""
    before = {source.path: source for source in (*old.sources, *old.shelf.sources)}
    for source in (*new.sources, *new.shelf.sources):
        earlier = before.pop(source.path, None)
        cut = earlier and earlier.data != source.data and earlier.text.startswith(source.text.rstrip())
        if cut and not source.data:
            yield Problem(source.path, None, f"the file was emptied; {_IF_MEANT}")
        elif cut and earlier and source.text[-1] != "\n" and earlier.text[len(source.text) :][:1] != "\n":
            line = source.text.count("\n") + 1
            yield Problem(source.path, line, f"the file stops in mid-line, as if half-saved; {_IF_MEANT}")
    gone: list[Path] = []
    if set(old.settings.policy) <= set(new.settings.policy):
        contents = [source.data for source in new.sources]  # A file that was only renamed is not gone.
        gone += [one.path for one in old.sources if one.path in before and one.data and one.data not in contents]
    if new.settings.contracts and set(old.settings.contracts) <= set(new.settings.contracts):
        # Without any other contract, agents can only do less.
        narrowers = [one.source.path for tool, one in old.contracts.behind.items() if tool not in new.contracts.behind]
        gone += [path for path in (*narrowers, old.lock_file) if path in before]
    yield from (Problem(path, None, f"the file is gone; {_IF_MEANT}") for path in gone)


def being_written(files: Iterable[Path]) -> Path | None:
    return next(filter(_open_for_writing, files), None)


def _open_for_writing(path: Path) -> bool:
    """Linux grants a read lease only on a file that nobody has open for writing. Some network drives grant none."""
    if sys.platform != "linux":
        return False
    try:
        with path.open("rb") as file:
            # Should a writer arrive in this instant, the signal that tells us must be a harmless one.
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
