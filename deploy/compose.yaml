# Postgres, the collector and the example program:
#   deploy/make-secrets.sh
#   docker compose -f deploy/compose.yaml up --build
name: spendfuse

x-locked-down: &locked-down
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: spendfuse
      POSTGRES_DB: spendfuse
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?run deploy/make-secrets.sh}
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      # Over TCP: while it creates the database, Postgres listens on its socket alone.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, spendfuse]
      interval: 2s
      retries: 30

  collector:
    <<: *locked-down
    build: {context: .., dockerfile: deploy/Dockerfile, target: collector}
    restart: unless-stopped
    command: [serve, --host, 0.0.0.0, --rules, /etc/spendfuse/budget.yaml]
    environment:
      SPENDFUSE_DATABASE_URL: postgres://spendfuse@postgres/spendfuse
      PGPASSWORD: ${POSTGRES_PASSWORD:?run deploy/make-secrets.sh}
      SPENDFUSE_APP_TOKEN: ${SPENDFUSE_APP_TOKEN:?run deploy/make-secrets.sh}
      SPENDFUSE_READ_TOKEN: ${SPENDFUSE_READ_TOKEN:?run deploy/make-secrets.sh}
      SPENDFUSE_ADMIN_TOKEN: ${SPENDFUSE_ADMIN_TOKEN:?run deploy/make-secrets.sh}
      SLACK_WEBHOOK_URL:
    # The folder, not the file: a mounted file stops following edits once an editor replaces it.
    volumes: ["../examples:/etc/spendfuse:ro"]
    ports: ["127.0.0.1:4380:4380"]
    stop_grace_period: 15s
    depends_on:
      postgres: {condition: service_healthy}

  example:
    <<: *locked-down
    build: {context: .., dockerfile: deploy/Dockerfile, target: example}
    init: true
    environment:
      OTEL_SERVICE_NAME: support-bot
      SPENDFUSE_URL: http://collector:4380
      SPENDFUSE_APP_TOKEN: ${SPENDFUSE_APP_TOKEN:?run deploy/make-secrets.sh}
    # The spool and the last known rules outlive the container.
    volumes: ["example-state:/var/lib/spendfuse"]
    depends_on:
      collector: {condition: service_healthy}

volumes:
  postgres:
  example-state:
