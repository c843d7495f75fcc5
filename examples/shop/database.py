"""The shop's SQLite database, made and filled on first use."""

import sqlite3
from contextlib import closing, contextmanager
from pathlib import Path

FILE = Path(__file__).with_name("shop.db")
SCHEMA = """
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS customers (tenant, id, PRIMARY KEY (tenant, id));
CREATE TABLE IF NOT EXISTS orders (tenant, id, status, total_cents, parcel, PRIMARY KEY (tenant, id));
CREATE TABLE IF NOT EXISTS refunds (id PRIMARY KEY, tenant, order_id, amount_cents, iban, operation);
CREATE TABLE IF NOT EXISTS bookings (id PRIMARY KEY, tenant, customer_id, slot, notes, UNIQUE (tenant, slot));
INSERT OR IGNORE INTO customers VALUES ('north', '7c9e6679-7425-40de-944b-e07fc1f90ae7');
INSERT OR IGNORE INTO orders VALUES
  ('north', 'A-1001', 'shipped', 4200, 'P-77'), ('north', 'A-1002', 'paid', 25000, NULL),
  ('south', 'B-2001', 'paid', 900, NULL);
PRAGMA user_version = 1;
COMMIT;
"""


@contextmanager
def transaction():
    """A connection of its own for each call, since handlers run on several threads."""
    with closing(sqlite3.connect(FILE)) as db:
        db.row_factory = sqlite3.Row
        if not db.execute("PRAGMA user_version").fetchone()[0]:
            db.executescript(SCHEMA)
        with db:
            yield db
