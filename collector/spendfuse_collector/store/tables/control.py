"""Tables of what is pushed to programs, of who listens, and of what people did."""

from sqlalchemy import JSON, BigInteger, Boolean, Column, Double, Integer, Table, Text

from spendfuse_collector.store.schema import Name, Serial, metadata

# One row. Whoever changes rules or kills locks it, so versions rise in the order of commits.
fleet = Table(
    "fleet",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),
    Column("version", BigInteger, nullable=False),
    Column("hash_key", Text, nullable=False),
)

rule_sets = Table(
    "rule_sets",
    metadata,
    Column("command", Text, primary_key=True),  # serve or run
    Column("digest", Text, nullable=False),
    Column("rules", JSON, nullable=False),  # without receivers, which hold secrets
    Column("version", BigInteger, nullable=False),
    Column("replaced", JSON, nullable=False),  # digests of the sets that came before
    Column("seen_at", Double, nullable=False),  # when a replica last had this set in its file
    Column("stopped", Boolean, nullable=False),  # that replica has shut down since
)

kills = Table(
    "kills",
    metadata,
    Column("id", Name, primary_key=True),
    Column("match", JSON, nullable=False),
    Column("reason", Text, nullable=False),
    Column("origin", Text, nullable=False),
    Column("rule", Text),  # the rule that tripped it
    Column("version", BigInteger, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("expires_at", Double),
    Column("lifted_at", Double, index=True),
)

processes = Table(
    "processes",
    metadata,
    Column("id", Name, primary_key=True),
    Column("service", Text, nullable=False),
    Column("applied_version", BigInteger, nullable=False),
    Column("live_until", Double, nullable=False),
)

actions = Table(
    "actions",
    metadata,
    Column("id", Serial, primary_key=True),
    Column("at", Double, nullable=False),
    Column("action", Text, nullable=False),
    Column("subject", Text, nullable=False),
    Column("detail", Text, nullable=False),
    Column("reason", Text, nullable=False),
    Column("origin", Text, nullable=False),
)
