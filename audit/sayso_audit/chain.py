"""The two hashes of the log's format."""

from hashlib import sha256

ORIGIN = "0" * 64


def payload_digest(salt: str, notes: bytes | None, content: bytes) -> str:
    digest = sha256(b"%s\n%s\n" % (salt.encode(), notes or b""))
    digest.update(content)
    return digest.hexdigest()


def event_hash(
    previous: str, seq: int, time: str, kind: str, call: str | None, session: str | None, digest: str | None, body: str
) -> str:
    text = f"{previous}\n{seq}\n{time}\n{kind}\n{call or ''}\n{session or ''}\n{digest or ''}\n{body}"
    return sha256(text.encode()).hexdigest()
