"""Handlers for the contracts in contracts/. Their arguments have been checked before they are called."""

from uuid import uuid4

from database import transaction

import sayso

STATUS = """
SELECT iif(refunds.id IS NULL, status, 'refunded') AS status, total_cents, parcel,
       coalesce(amount_cents, 0) AS refunded_cents
FROM orders LEFT JOIN refunds ON refunds.tenant = orders.tenant AND order_id = orders.id
WHERE orders.tenant = ? AND orders.id = ?
"""


def status(tenant, order_id):
    with transaction() as db:
        order = db.execute(STATUS, (tenant, order_id)).fetchone()
    if order is None:
        raise sayso.ToolError("ORDER_NOT_FOUND", f"There is no order {order_id}.")
    return order


def refund(tenant, order_id, amount_cents, iban=None):
    order = status(tenant, order_id)
    if amount_cents > (left := order["total_cents"] - order["refunded_cents"]):
        raise sayso.ToolError("AMOUNT_TOO_HIGH", f"At most {left} cents can be refunded.")
    row = (str(uuid4()), tenant, order_id, amount_cents, iban, sayso.context().operation)
    with transaction() as db:
        db.execute("INSERT INTO refunds VALUES (?, ?, ?, ?, ?, ?)", row)
    return {"refund_id": row[0]}
