"""Create the collector's tables."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

NAME = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")


def upgrade() -> None:
    op.create_table(
        "account_hours",
        sa.Column("id", NAME, nullable=False),
        sa.Column("hour", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("account", sa.Text(), nullable=False),
        sa.Column("amount", sa.BigInteger(), nullable=False),
        sa.Column("judged_amount", sa.BigInteger(), nullable=False),
        sa.Column("judged_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("id", "hour", name=op.f("account_hours_pkey")),
    )
    op.create_index(op.f("account_hours_hour_idx"), "account_hours", ["hour"], unique=False)
    op.create_table(
        "accounts",
        sa.Column(
            "id",
            sa.BigInteger().with_variant(sa.Integer(), "sqlite"),
            autoincrement=False,
            nullable=False,
        ),
        sa.Column("limit_id", sa.BigInteger(), nullable=False),
        sa.Column("tag", NAME, nullable=False),
        sa.Column("key", sa.Text(), nullable=False),
        sa.Column("window_start", sa.BigInteger(), nullable=False),
        sa.Column("window_end", sa.BigInteger(), nullable=False),
        sa.Column("spent", sa.BigInteger(), nullable=False),
        sa.Column("rule_limit", sa.BigInteger(), nullable=True),
        sa.Column("used_at", sa.BigInteger(), nullable=False),
        sa.Column("raised_limit", sa.BigInteger(), server_default="0", nullable=False),
        sa.Column("refused_under", sa.BigInteger(), nullable=True),
        sa.Column("exhausted", sa.Boolean(), server_default=sa.text("false"), nullable=False),
        sa.Column("recounted", sa.BigInteger(), server_default="0", nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("accounts_pkey")),
    )
    op.create_index(
        op.f("accounts_tag_window_start_idx"), "accounts", ["tag", "window_start"], unique=False
    )
    op.create_table(
        "actions",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), nullable=False),
        sa.Column("at", sa.Double(), nullable=False),
        sa.Column("action", sa.Text(), nullable=False),
        sa.Column("subject", sa.Text(), nullable=False),
        sa.Column("detail", sa.Text(), nullable=False),
        sa.Column("reason", sa.Text(), nullable=False),
        sa.Column("origin", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("actions_pkey")),
    )
    op.create_table(
        "alert_marks",
        sa.Column("id", NAME, nullable=False),
        sa.Column("expires_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("alert_marks_pkey")),
    )
    op.create_index(op.f("alert_marks_expires_at_idx"), "alert_marks", ["expires_at"], unique=False)
    op.create_table(
        "alert_tallies",
        sa.Column("id", NAME, nullable=False),
        sa.Column("untold", sa.Text(), nullable=True),
        sa.Column("quiet_until", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("alert_tallies_pkey")),
    )
    op.create_table(
        "alerts",
        sa.Column("id", NAME, nullable=False),
        sa.Column("at", sa.Double(), nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("rule", NAME, nullable=True),
        sa.Column("event", sa.Text(), nullable=False),
        sa.Column("routed", sa.Boolean(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("alerts_pkey")),
    )
    op.create_index(op.f("alerts_at_idx"), "alerts", ["at"], unique=False)
    op.create_index(
        "alerts_unrouted_idx",
        "alerts",
        ["at"],
        unique=False,
        postgresql_where=sa.text("NOT routed"),
        sqlite_where=sa.text("NOT routed"),
    )
    op.create_table(
        "calls",
        sa.Column("ended_ns", sa.BigInteger(), nullable=False),
        sa.Column("trace_id", sa.LargeBinary(), nullable=False),
        sa.Column("span_id", sa.LargeBinary(), nullable=False),
        sa.Column("counted", sa.Boolean(), nullable=False),
        sa.Column("calls", sa.BigInteger(), nullable=False),
        sa.Column("refused", sa.BigInteger(), nullable=False),
        sa.Column("unpriced", sa.BigInteger(), nullable=False),
        sa.Column("input_tokens", sa.BigInteger(), nullable=False),
        sa.Column("output_tokens", sa.BigInteger(), nullable=False),
        sa.Column("nano_usd", sa.BigInteger(), nullable=False),
        sa.Column("estimated_nano_usd", sa.BigInteger(), nullable=False),
        sa.Column("service", NAME, nullable=False),
        sa.Column("provider", NAME, nullable=False),
        sa.Column("model", NAME, nullable=False),
        sa.Column("stage", NAME, nullable=False),
        sa.Column("node", NAME, nullable=False),
        sa.Column("tenant", NAME, nullable=False),
        sa.Column("user", NAME, nullable=False),
        sa.Column("session", NAME, nullable=False),
        sa.Column("other_labels", NAME, nullable=False),
        sa.Column("run_id", NAME, nullable=False),
        sa.Column("started_ns", sa.BigInteger(), nullable=False),
        sa.Column("parent_span_id", sa.LargeBinary(), nullable=False),
        sa.Column("ours", sa.Boolean(), nullable=False),
        sa.Column("operation", sa.Text(), nullable=False),
        sa.Column("outcome", sa.Text(), nullable=False),
        sa.Column("cost_source", sa.Text(), nullable=False),
        sa.Column("cache_read_tokens", sa.Integer(), nullable=False),
        sa.Column("cache_write_tokens", sa.Integer(), nullable=False),
        sa.Column("reasoning_tokens", sa.Integer(), nullable=False),
        sa.Column("output_limit", sa.Integer(), nullable=False),
        sa.Column("response_model", sa.Text(), nullable=True),
        sa.Column("response_id", sa.Text(), nullable=True),
        sa.Column("error_type", sa.Text(), nullable=True),
        sa.Column("rule", sa.Text(), nullable=True),
        sa.Column("action", sa.Text(), nullable=True),
        sa.Column("cause", sa.Text(), nullable=True),
        sa.Column("shape", sa.Text(), nullable=True),
        sa.Column("from_sdk", sa.Boolean(), nullable=False),
        sa.Column("response_key", sa.BigInteger(), nullable=True),
        sa.Column("family_key", sa.BigInteger(), nullable=True),
        sa.Column("nesting_key", sa.BigInteger(), nullable=True),
        sa.PrimaryKeyConstraint("ended_ns", "trace_id", "span_id", name=op.f("calls_pkey")),
    )
    op.create_index(
        "calls_family_key_idx",
        "calls",
        ["family_key"],
        unique=False,
        postgresql_where=sa.text("family_key IS NOT NULL"),
        sqlite_where=sa.text("family_key IS NOT NULL"),
    )
    op.create_index(
        "calls_nesting_key_idx",
        "calls",
        ["nesting_key"],
        unique=False,
        postgresql_where=sa.text("nesting_key IS NOT NULL"),
        sqlite_where=sa.text("nesting_key IS NOT NULL"),
    )
    op.create_index(
        "calls_response_key_idx",
        "calls",
        ["response_key"],
        unique=False,
        postgresql_where=sa.text("response_key IS NOT NULL"),
        sqlite_where=sa.text("response_key IS NOT NULL"),
    )
    op.create_table(
        "days",
        sa.Column("start", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("end", sa.BigInteger(), nullable=False),
        sa.Column("opened_at", sa.BigInteger(), nullable=False),
        sa.Column("pruned", sa.Boolean(), nullable=False),
        sa.PrimaryKeyConstraint("start", name=op.f("days_pkey")),
    )
    op.create_table(
        "fleet",
        sa.Column("id", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("version", sa.BigInteger(), nullable=False),
        sa.Column("hash_key", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("fleet_pkey")),
    )
    op.create_table(
        "holders",
        sa.Column("id", NAME, nullable=False),
        sa.Column("seq", sa.BigInteger(), nullable=False),
        sa.Column("heard_at", sa.Double(), nullable=False),
        sa.Column("gone", sa.Boolean(), nullable=False),
        sa.Column("dropped_calls", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("holders_pkey")),
    )
    op.create_table(
        "kills",
        sa.Column("id", NAME, nullable=False),
        sa.Column("match", sa.JSON(), nullable=False),
        sa.Column("reason", sa.Text(), nullable=False),
        sa.Column("origin", sa.Text(), nullable=False),
        sa.Column("rule", sa.Text(), nullable=True),
        sa.Column("version", sa.BigInteger(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("expires_at", sa.Double(), nullable=True),
        sa.Column("lifted_at", sa.Double(), nullable=True),
        sa.PrimaryKeyConstraint("id", name=op.f("kills_pkey")),
    )
    op.create_index(op.f("kills_lifted_at_idx"), "kills", ["lifted_at"], unique=False)
    op.create_table(
        "leases",
        sa.Column("account_id", sa.BigInteger(), nullable=False),
        sa.Column("holder", NAME, nullable=False),
        sa.Column("number", sa.BigInteger(), nullable=False),
        sa.Column("seq", sa.BigInteger(), nullable=False),
        sa.Column("ceiling", sa.BigInteger(), nullable=False),
        sa.Column("spent", sa.BigInteger(), nullable=False),
        sa.Column("kept", sa.BigInteger(), nullable=False),
        sa.Column("charged", sa.BigInteger(), nullable=False),
        sa.Column("released", sa.BigInteger(), nullable=False),
        sa.Column("closed", sa.Boolean(), nullable=False),
        sa.Column("scarce", sa.Boolean(), nullable=False),
        sa.Column("recalled", sa.Boolean(), nullable=False),
        sa.Column("queued_amount", sa.BigInteger(), nullable=False),
        sa.Column("queued_since", sa.Double(), nullable=False),
        sa.Column("reported_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("account_id", "holder", "number", name=op.f("leases_pkey")),
    )
    op.create_index(op.f("leases_holder_idx"), "leases", ["holder"], unique=False)
    op.create_index(
        "leases_recalled_idx",
        "leases",
        ["recalled"],
        unique=False,
        postgresql_where=sa.text("recalled"),
        sqlite_where=sa.text("recalled = 1"),
    )
    op.create_table(
        "limits",
        sa.Column(
            "id",
            sa.BigInteger().with_variant(sa.Integer(), "sqlite"),
            autoincrement=False,
            nullable=False,
        ),
        sa.Column("amount", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("limits_pkey")),
    )
    op.create_table(
        "outbox",
        sa.Column("alert_id", NAME, nullable=False),
        sa.Column("receiver", NAME, nullable=False),
        sa.Column("at", sa.Double(), nullable=False),
        sa.Column("topic", NAME, nullable=False),
        sa.Column("subject", NAME, nullable=False),
        sa.Column("mutable", sa.Boolean(), nullable=False),
        sa.Column("state", NAME, nullable=False),
        sa.Column("attempts", sa.Integer(), nullable=False),
        sa.Column("error", sa.Text(), nullable=True),
        sa.Column("tried_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("alert_id", "receiver", name=op.f("outbox_pkey")),
    )
    op.create_index("outbox_state_idx", "outbox", ["state", "receiver", "tried_at"], unique=False)
    op.create_table(
        "processes",
        sa.Column("id", NAME, nullable=False),
        sa.Column("service", sa.Text(), nullable=False),
        sa.Column("applied_version", sa.BigInteger(), nullable=False),
        sa.Column("live_until", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("processes_pkey")),
    )
    op.create_table(
        "receiver_turns",
        sa.Column("receiver", NAME, nullable=False),
        sa.Column("ready_at", sa.Double(), nullable=False),
        sa.Column("claimed_until", sa.Double(), nullable=False),
        sa.Column("failures", sa.Integer(), nullable=False),
        sa.PrimaryKeyConstraint("receiver", name=op.f("receiver_turns_pkey")),
    )
    op.create_table(
        "rollups",
        sa.Column("cut", sa.SmallInteger(), nullable=False),
        sa.Column("start", sa.BigInteger(), nullable=False),
        sa.Column("digest", sa.BigInteger(), nullable=False),
        sa.Column("calls", sa.BigInteger(), nullable=False),
        sa.Column("refused", sa.BigInteger(), nullable=False),
        sa.Column("unpriced", sa.BigInteger(), nullable=False),
        sa.Column("input_tokens", sa.BigInteger(), nullable=False),
        sa.Column("output_tokens", sa.BigInteger(), nullable=False),
        sa.Column("nano_usd", sa.BigInteger(), nullable=False),
        sa.Column("estimated_nano_usd", sa.BigInteger(), nullable=False),
        sa.Column("service", NAME, nullable=False),
        sa.Column("provider", NAME, nullable=False),
        sa.Column("model", NAME, nullable=False),
        sa.Column("stage", NAME, nullable=False),
        sa.Column("node", NAME, nullable=False),
        sa.Column("tenant", NAME, nullable=False),
        sa.Column("user", NAME, nullable=False),
        sa.Column("session", NAME, nullable=False),
        sa.Column("other_labels", NAME, nullable=False),
        sa.PrimaryKeyConstraint("cut", "start", "tenant", "digest", name=op.f("rollups_pkey")),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "rule_sets",
        sa.Column("command", sa.Text(), nullable=False),
        sa.Column("digest", sa.Text(), nullable=False),
        sa.Column("rules", sa.JSON(), nullable=False),
        sa.Column("version", sa.BigInteger(), nullable=False),
        sa.Column("replaced", sa.JSON(), nullable=False),
        sa.Column("seen_at", sa.Double(), nullable=False),
        sa.Column("stopped", sa.Boolean(), nullable=False),
        sa.PrimaryKeyConstraint("command", name=op.f("rule_sets_pkey")),
    )
    op.create_table(
        "runs",
        sa.Column("run_id", NAME, nullable=False),
        sa.Column("first_ns", sa.BigInteger(), nullable=False),
        sa.Column("last_ns", sa.BigInteger(), nullable=False),
        sa.Column("started_ns", sa.BigInteger(), nullable=False),
        sa.Column("cost_bin", sa.SmallInteger(), nullable=False),
        sa.Column("calls", sa.BigInteger(), nullable=False),
        sa.Column("refused", sa.BigInteger(), nullable=False),
        sa.Column("unpriced", sa.BigInteger(), nullable=False),
        sa.Column("input_tokens", sa.BigInteger(), nullable=False),
        sa.Column("output_tokens", sa.BigInteger(), nullable=False),
        sa.Column("nano_usd", sa.BigInteger(), nullable=False),
        sa.Column("estimated_nano_usd", sa.BigInteger(), nullable=False),
        sa.Column("service", NAME, nullable=False),
        sa.Column("tenant", NAME, nullable=False),
        sa.Column("user", NAME, nullable=False),
        sa.Column("session", NAME, nullable=False),
        sa.Column("other_labels", NAME, nullable=False),
        sa.Column("stopped_by", sa.Text(), nullable=True),
        sa.PrimaryKeyConstraint("run_id", name=op.f("runs_pkey")),
        sqlite_with_rowid=False,
    )
    op.create_index("runs_cost_bin_idx", "runs", ["cost_bin", "first_ns"], unique=False)
    op.create_table(
        "silences",
        sa.Column("id", NAME, nullable=False),
        sa.Column("receiver", NAME, nullable=False),
        sa.Column("rule", NAME, nullable=False),
        sa.Column("key", sa.Text(), nullable=False),
        sa.Column("until", sa.Double(), nullable=False),
        sa.Column("origin", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("silences_pkey")),
    )


def downgrade() -> None:
    op.drop_table("silences")
    op.drop_table("runs")
    op.drop_table("rule_sets")
    op.drop_table("rollups")
    op.drop_table("receiver_turns")
    op.drop_table("processes")
    op.drop_table("outbox")
    op.drop_table("limits")
    op.drop_table("leases")
    op.drop_table("kills")
    op.drop_table("holders")
    op.drop_table("fleet")
    op.drop_table("days")
    op.drop_table("calls")
    op.drop_table("alerts")
    op.drop_table("alert_tallies")
    op.drop_table("alert_marks")
    op.drop_table("actions")
    op.drop_table("accounts")
    op.drop_table("account_hours")
