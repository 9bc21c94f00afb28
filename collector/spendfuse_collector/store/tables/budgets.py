"""Tables of shared accounts and of the credit that processes hold on them."""

from sqlalchemy import BigInteger, Boolean, Column, Double, Index, Table, Text, text

from spendfuse_collector.store.schema import Name, Serial, metadata

accounts = Table(
    "accounts",
    metadata,
    Column("id", Serial, primary_key=True, autoincrement=False),
    Column("limit_id", BigInteger, nullable=False),
    Column("tag", Name, nullable=False),  # its rule and measure
    Column("key", Text, nullable=False),  # a JSON list of label values
    Column("window_start", BigInteger, nullable=False),
    Column("window_end", BigInteger, nullable=False),  # both 0 with no window
    Column("spent", BigInteger, nullable=False),  # by the ledger
    Column("rule_limit", BigInteger),  # what the latest call's labels chose
    Column("used_at", BigInteger, nullable=False),
    Column("raised_limit", BigInteger, nullable=False, server_default="0"),
    Column("refused_under", BigInteger),  # a limit near which a call was refused
    Column("exhausted", Boolean, nullable=False, server_default=text("false")),
    Column("recounted", BigInteger, nullable=False, server_default="0"),  # part of `spent`
    Index(None, "tag", "window_start"),
)

# Set through the API. They outlast windows.
limits = Table(
    "limits",
    metadata,
    Column("id", Serial, primary_key=True, autoincrement=False),
    Column("amount", BigInteger, nullable=False),
)

# A row is changed only under its account's lock.
leases = Table(
    "leases",
    metadata,
    Column("account_id", BigInteger, primary_key=True),
    Column("holder", Name, primary_key=True, index=True),
    Column("number", BigInteger, primary_key=True),
    Column("seq", BigInteger, nullable=False),
    Column("ceiling", BigInteger, nullable=False),
    Column("spent", BigInteger, nullable=False),
    Column("kept", BigInteger, nullable=False),
    Column("charged", BigInteger, nullable=False),
    Column("released", BigInteger, nullable=False),
    Column("closed", Boolean, nullable=False),
    Column("scarce", Boolean, nullable=False),
    Column("recalled", Boolean, nullable=False),
    Column("queued_amount", BigInteger, nullable=False),
    Column("queued_since", Double, nullable=False),
    Column("reported_at", Double, nullable=False),
)
Index(
    "leases_recalled_idx",
    leases.c.recalled,
    postgresql_where=text("recalled"),
    sqlite_where=text("recalled = 1"),
)

holders = Table(
    "holders",
    metadata,
    Column("id", Name, primary_key=True),
    Column("seq", BigInteger, nullable=False),
    Column("heard_at", Double, nullable=False),
    Column("gone", Boolean, nullable=False),  # it said farewell, and the ledger has its calls
    Column("dropped_calls", BigInteger, nullable=False),
)
