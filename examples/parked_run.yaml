rules:
  - name: pace                     # two of the job's four steps fit in a minute
    per: process
    window: minute
    limit: {usd: 0.005}
