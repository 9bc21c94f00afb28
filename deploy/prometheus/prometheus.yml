# What to add to Prometheus. Scrape each replica by itself, not through a load balancer.
global:
  scrape_interval: 30s
  evaluation_interval: 30s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: spendfuse
    authorization:
      credentials_file: spendfuse-read-token  # holds SPENDFUSE_READ_TOKEN
    static_configs:
      - targets: ["127.0.0.1:4380"]
