# Rules for the support bot. Every rule that matches a call applies to it.
rules:
  # No reply is longer or slower than this. It also keeps each call's hold small.
  - name: reply
    per: call
    limit: {output_tokens: 500, seconds: 60}

  # One ticket, with all of its model calls. This is the rule that stops the runaway.
  - name: ticket
    per: run
    limit: {usd: 0.25, tool_repeats: 3}

  # Each customer's day, across every process. The bot names the tenant in its metadata.
  - name: tenant-daily
    per: tenant
    window: day
    limit: {usd: 20}
    alert: {at: [50%, 80%, 100%]}

# To get the alerts in Slack, set the variable and take out the # signs:
#
# receivers:
#   ops:
#     slack: {webhook_url: "${SLACK_WEBHOOK_URL}"}
