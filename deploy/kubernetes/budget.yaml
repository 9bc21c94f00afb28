# Replace with your own; `spendfuse check` finds mistakes before a deploy does.
rules:
  - name: reply
    per: call
    limit: {output_tokens: 4000}

  - name: request
    per: run
    limit: {usd: 1, calls: 50}

  - name: company
    window: month
    limit: {usd: 1000}
    action: alert
