"""A handler for a contract file, and a contract that is declared by its function's types."""

import asyncio
import sqlite3
from datetime import UTC, date, datetime, time
from uuid import uuid4

from database import transaction
from pydantic import BaseModel

import sayso


def create(tenant: str, customer_id: str, slot: datetime, notes: str | None = None):
    row = (str(uuid4()), tenant, customer_id.lower(), slot.astimezone(UTC).isoformat(), notes)
    with transaction() as db:
        if not db.execute("SELECT 1 FROM customers WHERE tenant = ? AND id = ?", row[1:3]).fetchone():
            raise sayso.ToolError("CUSTOMER_NOT_FOUND", "This shop has no such customer.")
        try:
            db.execute("INSERT INTO bookings VALUES (?, ?, ?, ?, ?)", row)
        except sqlite3.IntegrityError:
            raise sayso.ToolError("SLOT_UNAVAILABLE", "That slot is taken; free_slots has others.") from None
    return {"booking_id": row[0], "slot_confirmed": slot}


class Slots(BaseModel):
    slots: list[datetime]


@sayso.contract(version="1.0.0", effect="read", bind={"tenant": "subject.tenant"})
async def free_slots(tenant: str, day: date) -> Slots:
    """Lists the fitting slots that are still free on a day."""

    def booked():
        with transaction() as db:
            return {row["slot"] for row in db.execute("SELECT slot FROM bookings WHERE tenant = ?", (tenant,))}

    taken = await asyncio.to_thread(booked)
    slots = (datetime.combine(day, time(hour), UTC) for hour in (9, 11, 14))
    return Slots(slots=[slot for slot in slots if slot.isoformat() not in taken])
