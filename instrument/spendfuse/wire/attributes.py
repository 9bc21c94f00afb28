"""Names of the span attributes that Spendfuse writes and the collector reads."""

OPERATION = "gen_ai.operation.name"
PROVIDER = "gen_ai.provider.name"
REQUEST_MODEL = "gen_ai.request.model"
REQUEST_MAX_TOKENS = "gen_ai.request.max_tokens"
RESPONSE_MODEL = "gen_ai.response.model"
RESPONSE_ID = "gen_ai.response.id"
CONVERSATION_ID = "gen_ai.conversation.id"
INPUT_TOKENS = "gen_ai.usage.input_tokens"
OUTPUT_TOKENS = "gen_ai.usage.output_tokens"
CACHE_READ_TOKENS = "gen_ai.usage.cache_read.input_tokens"
CACHE_WRITE_TOKENS = "gen_ai.usage.cache_write.input_tokens"
REASONING_TOKENS = "gen_ai.usage.reasoning.output_tokens"
COST_USD = "gen_ai.usage.cost"
ERROR_TYPE = "error.type"

COST_NANO_USD = "spendfuse.cost.nano_usd"
COST_SOURCE = "spendfuse.cost.source"
OUTCOME = "spendfuse.outcome"
RULE = "spendfuse.rule"
RUN_ID = "spendfuse.run.id"
LABEL_PREFIX = "spendfuse.label."
# What the rule did: block, trim or downgrade.
ACTION = "spendfuse.action"
# `BudgetExceeded.cause`, on a call that was refused or cut.
CAUSE = "spendfuse.cause"
# Requests sent to the provider, when that isn't 1: an SDK's retries, or 0 if none was sent.
REQUESTS = "spendfuse.requests"
# The names of the accounts whose leases paid for the call.
LEASES = "spendfuse.leases"
# Thresholds of local rules that the call crossed, each as "<percent> <measure> <rule>".
CROSSED = "spendfuse.crossed"
# Sizes and keyed hashes of the prompt, for the audit. Never text.
SHAPE = "spendfuse.shape"
