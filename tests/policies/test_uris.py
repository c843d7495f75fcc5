"""A URI that a condition may read is the one that a server's URL parser makes of it."""

import random
from contextlib import suppress
from urllib.parse import unquote

from pydantic import AnyUrl, ValidationError

from sayso_policies.arguments import misread
from sayso_policies.shapes import NORMALIZED_URI, Shape

STARTS = ["doc:", "doc://", "Doc://", "file:///", "file://localhost/", "https://h", "https://H"]
PARTS = ["/", "/", ".", "..", "a", "B", "%2e", "%41", "%20", ":", ":443", ":0", "@a", "\\", " ", "\t"]


def test_parsing_changes_no_readable_uri_but_for_its_escapes_and_a_last_slash():
    draw, shape, compared = random.Random(1), Shape.of({"format": NORMALIZED_URI}), 0
    for _ in range(20_000):
        uri = draw.choice(STARTS) + "".join(draw.choices(PARTS, k=draw.randint(1, 5)))
        if misread(uri, shape, ("args",)) is None:
            with suppress(ValidationError):
                assert unquote(str(AnyUrl(uri))).rstrip("/") == unquote(uri).rstrip("/"), uri
                compared += 1
    assert compared > 2000
