"""Times and ids, as the log has them."""

import itertools
import secrets
import time
from functools import lru_cache

_serial = itertools.count(secrets.randbits(40))


def call_id() -> str:
    """Ids sort by time, which keeps the log's index cheap to append to."""
    return f"{time.time_ns() // 1_000_000:011x}{next(_serial) & 0xFFFFFFFFFF:010x}"


def timestamp() -> str:
    seconds, milliseconds = divmod(time.time_ns() // 1_000_000, 1000)
    return f"{_second(seconds)}.{milliseconds:03}Z"


@lru_cache(maxsize=1)
def _second(seconds: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds))
