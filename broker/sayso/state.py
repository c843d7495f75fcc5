"""The state folder: who owns it, and the keys that Sayso generates there."""

import fcntl
import os
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path


class StateError(Exception):
    """The state folder cannot be used."""


class Busy(StateError):
    """Another process owns the folder."""


class StateDir:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.log = path / "audit.db"
        self._lock = path / "broker.lock"

    @contextmanager
    def owned(self, patience: float = 0.0) -> Iterator[None]:
        """Be the only writer. The system gives the lock up when the process dies, however it dies."""
        with self._guarded():
            self.path.mkdir(0o700, parents=True, exist_ok=True)
            lock = os.fdopen(os.open(self._lock, os.O_RDWR | os.O_CREAT, 0o600), "w")
        with lock:
            deadline = time.monotonic() + patience
            while not _try_lock(lock.fileno(), fcntl.LOCK_EX):
                if time.monotonic() >= deadline:
                    where = f" at {url}" if (url := self.broker_url()) else ""
                    raise Busy(f"another broker is running{where} on the state folder {self.path}")
                time.sleep(0.05)
            lock.truncate()
            yield

    def announce(self, url: str) -> None:
        with self._guarded():
            self._lock.write_text(f"{url} {os.getpid()}")

    def broker_url(self) -> str | None:
        return (self.announcement() or "").partition(" ")[0] or None

    def announcement(self) -> str | None:
        """The address and process id of the broker that owns the folder now."""
        try:
            with self._lock.open() as lock:
                return None if _try_lock(lock.fileno(), fcntl.LOCK_SH) else lock.read() or None
        except OSError:
            return None

    def write_private(self, name: str, text: str) -> None:
        with self._guarded():
            _write_whole(self.path / name, text, os.replace)

    def key(self, name: str) -> str:
        """A generated key, made when first asked for. Deleting its file replaces it at the next reload."""
        file = self.path / "keys" / name
        with self._guarded():
            if not file.exists():
                self.path.mkdir(0o700, parents=True, exist_ok=True)
                file.parent.mkdir(0o700, exist_ok=True)
                _write_whole(file, f"sayso_{secrets.token_urlsafe(32)}\n", os.link)
            if not (key := file.read_text().strip()):
                raise StateError(f"the key file {file} is empty; delete it to get a new key")
            return key

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StateError(f"cannot use the state folder {self.path}: {error.strerror}") from None


def _try_lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _write_whole(path: Path, text: str, place: Callable[[Path, Path], None]) -> None:
    """No reader sees the file half-written. Placed by `os.link`, the first of two writers wins."""
    draft = path.with_name(f".{secrets.token_hex(8)}")
    try:
        with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT, 0o600), "w") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        place(draft, path)
    except FileExistsError:
        pass
    finally:
        draft.unlink(missing_ok=True)
