# An OpenTelemetry Collector that sends every span to your tracing backend and to Spendfuse.
# It is for programs with other instrumentors, whose calls are then priced, counted and alerted on.
# A program that runs Spendfuse sends its own calls; a second copy is recognised and not counted.
receivers:
  otlp:
    protocols:
      # Listen on 0.0.0.0 only where all who can reach it may add to the ledger.
      grpc: {endpoint: "127.0.0.1:4317"}
      http: {endpoint: "127.0.0.1:4318"}

processors:
  batch:
    timeout: 1s
    send_batch_size: 500
    send_batch_max_size: 1000

exporters:
  otlp/tracing:
    endpoint: ${env:TRACING_ENDPOINT}
  otlphttp/spendfuse:
    endpoint: ${env:SPENDFUSE_URL}
    headers:
      Authorization: Bearer ${env:SPENDFUSE_APP_TOKEN}
    retry_on_failure:
      max_elapsed_time: 0s  # never give up: a dropped span is spend that no one sees

service:
  pipelines:
    traces/tracing:
      receivers: [otlp]
      processors: [batch]  # sample here
      exporters: [otlp/tracing]
    traces/spendfuse:
      receivers: [otlp]
      processors: [batch]  # never sample here
      exporters: [otlphttp/spendfuse]
