"""What a request and a span may hold."""

MAX_BODY_BYTES = 20 * 1024 * 1024  # also once unpacked
MAX_SPANS = 100_000  # in one request
# Parsed, each takes a few hundred bytes, however little it took in the body.
MAX_JSON_CONTAINERS = 1_500_000

MAX_ATTRIBUTES = 10_000  # read from one span
MAX_TEXT_CHARS = 256  # an attribute's name
MAX_LIST_ITEMS = 1024  # leases and crossed thresholds
MAX_ITEM_CHARS = 1024
MAX_SHAPE_CHARS = 16_384
MAX_JSON_ATTRIBUTE_CHARS = 256 * 1024  # metadata and usage that come as JSON text

MAX_TOKENS = 1_000_000_000
MAX_REQUESTS = 100_000
MAX_COST_USD = 10_000

MAX_AGE_SECONDS = 5 * 365 * 86_400
MAX_AHEAD_SECONDS = 86_400
