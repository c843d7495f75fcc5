"""examples/shop, through the official client."""

import json
import os
import re
import shlex
import shutil
import sqlite3
import sys
from contextlib import closing

import pytest

from tests.harness import ROOT, free_port, listening, until

CUSTOMER, IBAN = "7c9e6679-7425-40de-944b-e07fc1f90ae7", "DE89370400440532013000"
NORTH = {"sayso/subject": {"tenant": "north"}}


@pytest.fixture(scope="module")
def shop(shared_project):
    project, carrier = shared_project, free_port()
    shutil.copytree(
        ROOT / "examples/shop", project.folder, ignore=shutil.ignore_patterns("shop.db*"), dirs_exist_ok=True
    )
    project.config.write_text(f'listen = "127.0.0.1:0"\nstate_dir = "state"\n{project.config.read_text()}')
    project.carrier = project.spawn([sys.executable, "carrier.py", str(carrier)])
    path = f"{os.path.dirname(sys.executable)}{os.pathsep}{os.environ['PATH']}"
    project.start({"CARRIER_URL": f"http://127.0.0.1:{carrier}", "PATH": path})
    until(lambda: listening(carrier))
    project.keys = {agent: project.cli("keys", "show", agent).stdout.strip() for agent in ("support", "kiosk")}
    return project


def rows(shop, query):
    with closing(sqlite3.connect(shop.folder / "shop.db")) as db:
        return db.execute(query).fetchall()


def text(result):
    return result.content[0].text


@pytest.mark.parametrize(("era", "day"), [("legacy", "2027-03-01"), ("modern", "2027-03-02")])
async def test_a_booking(shop, era, day):
    async with shop.official_client(era, key=shop.keys["support"]) as client:
        tools = {tool.name: tool for tool in (await client.list_tools()).tools}
        assert tools.keys() == {
            "create_booking",
            "free_slots",
            "order_status",
            "refund_order",
            "search_help",
            "track_parcel",
        }
        assert tools["create_booking"].output_schema["required"] == ["booking_id", "slot_confirmed"]

        async def call(tool, **arguments):
            return await client.call_tool(tool, arguments, meta=NORTH)

        first, *others = (await call("free_slots", day=day)).structured_content["slots"]
        assert text(await call("create_booking", customer_id="7", slot="Monday")).count("expected") == 2
        booked = (await call("create_booking", customer_id=CUSTOMER, slot=first)).structured_content
        assert rows(shop, f"SELECT id FROM bookings WHERE slot LIKE '{day}%'") == [(booked["booking_id"],)]
        assert text(await call("create_booking", customer_id=CUSTOMER, slot=first)).startswith("SLOT_UNAVAILABLE: ")
        assert (await call("free_slots", day=day)).structured_content["slots"] == others
        assert [
            one["title"] for one in (await call("search_help", question="refunds")).structured_content["articles"]
        ] == ["Refunds"]


async def test_a_refund_and_what_the_auditor_sees(shop):
    async with shop.official_client("modern", key=shop.keys["support"]) as client:

        async def refund(order, cents):
            return await client.call_tool(
                "refund_order", {"order_id": order, "amount_cents": cents, "iban": IBAN}, meta=NORTH
            )

        refused = [await refund(*one) for one in (("B-2001", 1), ("A-1002", 25000), ("A-1001", 5000))]
        assert [text(one).partition(":")[0] for one in refused] == [
            "ORDER_NOT_FOUND",
            "APPROVAL_PENDING",
            "AMOUNT_TOO_HIGH",
        ]
        first, again = await refund("A-1001", 4200), await refund("A-1001", 4200)
    assert first.structured_content == again.structured_content
    assert first.meta["sayso/evidence"]["observed"] == {"result.refunded_cents": 4200}
    assert rows(shop, "SELECT iban, operation FROM refunds") == [(IBAN, first.meta["sayso/operation"])]

    async with shop.official_client("legacy", key=shop.keys["kiosk"]) as client:
        old = await client.call_tool("order_status", {"order": "A-1001"}, meta=NORTH)
    assert (old.structured_content, old.meta["sayso/deprecated"]) == ({"status": "refunded", "total": 42.0}, True)

    (query,) = re.findall(r"^sayso (audit sql .*)", (ROOT / "docs/contracts.md").read_text(), re.MULTILINE)
    found = json.loads(shop.cli(*shlex.split(query), "--json").stdout)
    locked = json.loads((shop.folder / "sayso.lock").read_text())["contracts"]
    assert found[-1] == {
        "tool": "order_status",
        "version": "1.0.0",
        "schema_hash": locked["order_status@1.0.0"]["hash"],
        "status": "ok",
        "told": None,
        "input": '{"order":"A-1001"}',
        "output": '{"status":"refunded","total":42.0}',
    }
    (document,) = shop.sql("SELECT text FROM documents WHERE hash = ?", found[-1]["schema_hash"])
    assert json.loads(document["text"]) == locked["order_status@1.0.0"]["contract"]
    assert IBAN not in str(found) and shop.cli("audit", "verify").exit_code == 0


async def test_a_parcel_with_and_without_the_carrier(shop):
    async with shop.official_client("legacy", key=shop.keys["support"]) as client:
        assert (await client.call_tool("track_parcel", {"parcel": "P-77"})).structured_content == {
            "stage": "on_the_road"
        }
        assert text(await client.call_tool("track_parcel", {"parcel": "P-1"})) == "PARCEL_NOT_FOUND: No such parcel."
        shop.carrier.terminate()
        shop.carrier.wait()
        result = await client.call_tool("track_parcel", {"parcel": "P-77"})
    assert (result.structured_content["stage"], "not real data" in text(result)) == ("unknown", True)


def test_it_passes_its_own_checks(shop):
    assert shop.cli("contracts", "check").stdout == "7 versions of 6 contracts checked: 0 errors, 0 warnings\n"
    assert shop.cli("contracts", "lock").stdout == "there is nothing new to lock\n"
    assert shop.cli("policy", "check").stdout.endswith("0 errors, 0 warnings\n")
    assert shop.cli("policy", "test").stdout == "1 passed, 0 failed\n"
