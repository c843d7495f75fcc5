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
    return _format(time.time_ns() // 1_000_000)


@lru_cache(maxsize=1)
def _format(milliseconds: int) -> str:
    seconds, rest = divmod(milliseconds, 1000)
    return f"{time.strftime('%Y-%m-%dT%H:%M:%S', time.gmtime(seconds))}.{rest:03}Z"
