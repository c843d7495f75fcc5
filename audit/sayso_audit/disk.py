"""The log's footing on disk: that its file is still its file, and that there is room to finish what it begins."""

import os
import resource
import shutil
import sqlite3
import time
from contextlib import closing, suppress
from pathlib import Path

_RESERVE_BYTES = 16 << 20
_RETRY_SECONDS = 0.5


class Footing:
    """Notices a log that was deleted, replaced or overwritten, to which SQLite would go on writing."""

    def __init__(self, path: Path, first_hash: str) -> None:
        self._path, self._name, self._wal, self._first_hash = path, str(path), f"{path}-wal", first_hash
        self._seen, self._wal_inode = os.stat(path), os.stat(self._wal).st_ino

    def holds(self) -> bool:
        try:
            now, wal = os.stat(self._name), os.stat(self._wal)
        except OSError:
            return False
        if now.st_ino != self._seen.st_ino or wal.st_ino != self._wal_inode or now.st_size < self._seen.st_size:
            return False
        if now.st_mtime_ns != self._seen.st_mtime_ns and not self._begins_as_before():
            return False
        self._seen = now
        return True

    def rescue(self, db: sqlite3.Connection) -> Path | None:
        """Copy the log out of a connection whose file is gone."""
        target = self._path.with_name(f"audit.rescued-{time.time_ns() // 1_000_000}.db")
        try:
            target.touch(0o600)
            with closing(sqlite3.connect(target)) as copy:
                db.backup(copy)
        except (sqlite3.Error, OSError):
            target.unlink(missing_ok=True)
            return None
        # Left behind, this log's WAL would be replayed into whichever file takes its name.
        with suppress(OSError):
            moved = not self._path.exists() or os.stat(self._name).st_ino != self._seen.st_ino
            if moved and os.stat(self._wal).st_ino == self._wal_inode:
                os.unlink(self._wal)
                os.unlink(f"{self._path}-shm")
        return target

    def _begins_as_before(self) -> bool:
        try:
            # `immutable` reads the main file alone, past the WAL and every cache.
            with closing(sqlite3.connect(f"{self._path.as_uri()}?mode=ro&immutable=1", uri=True)) as db:
                db.execute("PRAGMA writable_schema = ON")  # Tolerates the short file that a full disk leaves.
                return bool(db.execute("SELECT hash FROM events WHERE seq = 1").fetchone() == (self._first_hash,))
        except sqlite3.Error:
            return False


class Reserve:
    """Room that is held back in a file of its own, and given up only to record what has already happened."""

    def __init__(self, path: Path) -> None:
        self._file, self._wal = path.with_suffix(".reserve"), f"{path}-wal"
        self._size = min(_RESERVE_BYTES, shutil.disk_usage(path.parent).total // 4)
        self._held = self._file.exists() and self._file.stat().st_size == self._size
        self._retry_at = 0.0

    def admits(self, db: sqlite3.Connection, size: int) -> bool:
        """Whether new work may begin, writing `size` bytes."""
        limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
        if limit != resource.RLIM_INFINITY:
            # Under a file-size limit the room to keep is the second half of the WAL.
            self._size = min(self._size, limit // 2)
            if os.stat(self._wal).st_size + size > limit // 2:
                with suppress(sqlite3.Error):
                    db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
                if os.stat(self._wal).st_size + size > limit // 2:
                    return False
        if not self._held and time.monotonic() >= self._retry_at:
            self._retry_at = time.monotonic() + _RETRY_SECONDS
            self._take()
        return self._held

    def spend(self) -> None:
        self._held = False
        with suppress(OSError):
            self._file.unlink()

    def _take(self) -> None:
        try:
            if shutil.disk_usage(self._file.parent).free >= self._size * 3 // 2:
                self._file.write_bytes(os.urandom(self._size))  # Random, or a compressing file system keeps no room.
                self._held = True
        except OSError:
            self.spend()
