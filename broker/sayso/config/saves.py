"""Noticing that a config's files were saved, and that a save is not whole."""

import fcntl
import signal
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from sayso.config.load import Config, policy_files
from sayso.config.source import Problem, Stamps, stamp

_IF_MEANT = "if that is meant, run `sayso reload`"


def stamps(config: Config, faulty: Iterable[Path]) -> Stamps:
    """Polling these also sees what file events miss: swapped links, container mounts and network drives.

    `faulty` are the files of a failed reload, which the config in force may not know.
    """
    files = [config.path, *policy_files(config.path, config.settings.policy), *filter(None, [config.env_file])]
    return {file: stamp(file) for file in (*files, *faulty)}


def unfinished(old: Config, new: Config) -> Iterator[Problem]:
    """Signs that files which parse are still not what their author meant to leave."""
    before = {source.path: source for source in old.sources}
    for source in new.sources:
        earlier = before.pop(source.path, None)
        cut = earlier and earlier.data != source.data and earlier.text.startswith(source.text.rstrip())
        if cut and not source.data:
            yield Problem(source.path, None, f"the file was emptied; {_IF_MEANT}")
        elif cut and earlier and source.text[-1] != "\n" and earlier.text[len(source.text) :][:1] != "\n":
            line = source.text.count("\n") + 1
            yield Problem(source.path, line, f"the file stops in mid-line, as if half-saved; {_IF_MEANT}")
    if set(old.settings.policy) <= set(new.settings.policy):
        contents = [source.data for source in new.sources]
        for path, source in before.items():
            if source.data and source.data not in contents:  # A file that was only renamed is not gone.
                yield Problem(path, None, f"the file is gone; {_IF_MEANT}")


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
