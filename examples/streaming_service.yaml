require: {tenant: "*"}             # a call that has lost its label is refused

rules:
  - name: reply
    per: call
    limit: {output_tokens: 1000, seconds: 60}

  - name: tenant-daily             # small, so that a few requests reach it
    per: tenant
    window: day
    limit: {usd: 0.01}
