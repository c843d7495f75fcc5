import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from mcp.shared import inbound
from mcp_types import version

from sayso_adapters.mcp import protocol, wire
from sayso_adapters.mcp.framing import Event, Events, Lines, Oversize

texts = st.text('[]{}"\\ua\ud83d\ude00', max_size=6)
documents = st.recursive(texts, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3))


def depth(value):
    inner = value.values() if isinstance(value, dict) else value
    return 0 if isinstance(value, str) else 1 + max(map(depth, inner), default=0)


def test_the_tables_agree_with_the_sdk():
    assert (protocol.LEGACY, protocol.MODERN) == (version.HANDSHAKE_PROTOCOL_VERSIONS, version.MODERN_PROTOCOL_VERSIONS)
    assert protocol.NAMED_BY == inbound.NAME_BEARING_METHODS
    assert protocol.MODERN_STATUS.items() <= inbound.ERROR_CODE_HTTP_STATUS.items()


@given(st.text() | st.text("a =").map("=?base64?{}?=".format))
def test_header_values_are_written_as_the_sdk_writes_them(value):
    assert protocol.to_header(value) == inbound.encode_header_value(value)
    assert protocol.header_says(inbound.encode_header_value(value), value)
    assert not protocol.header_says(inbound.encode_header_value(value + "x"), value)


@given(documents, st.integers(1, 4))
def test_depth_is_counted_past_strings(document, limit):
    assert wire.deeper_than(json.dumps(document).encode(), limit) == (depth(document) > limit)


@given(documents)
def test_values_keep_their_bytes(document):
    text = json.dumps(document).encode()
    assert bytes(wire.parse(b'{"id":1,"result":{"v":%b}}' % text).result["v"]) == text


def test_the_disguise_of_surrogates_cannot_be_forged():
    with pytest.raises(wire.RpcError):
        wire.parse(b'{"params":{"a":"\\ud83d","b":"\xff","c":"x"}}')


def at_every_split(data, parser):
    results = []
    for cut in range(len(data) + 1):
        fed = parser()
        items = [*fed.feed(data[:cut]), *fed.feed(data[cut:])]
        results.append(["oversize" if isinstance(item, Oversize) else item for item in items])
    assert all(result == results[0] for result in results)
    return results[0], fed


def test_lines_at_every_split():
    assert at_every_split(b"one\n\n123456\n12345\nrest", lambda: Lines(5))[0] == [b"one", b"", "oversize", b"12345"]


def test_events_at_every_split():
    data = (
        b"\xef\xbb\xbfdata:a\r\ndata: b\r\n\r\n: note\n\nid: 7\nretry: 250\ndata:\n\n"
        b"event: other\rdata: c\r\rdata: 0123456789\ndata: 0123456789\n\ndata: d\n\nid: 8\ndata: cut"
    )
    events, parser = at_every_split(data, lambda: Events(16))
    assert events == [Event(b"message", b"a\nb"), Event(b"other", b"c"), "oversize", Event(b"message", b"d")]
    assert (parser.last_id, parser.retry) == ("7", 0.25)
