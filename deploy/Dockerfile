# From the repository's root:
#   docker build -f deploy/Dockerfile -t spendfuse:0.1.0 .
ARG PYTHON_IMAGE=python:3.13-slim

FROM ${PYTHON_IMAGE} AS build
WORKDIR /src
COPY pyproject.toml README.md LICENSE ./
COPY alembic alembic
COPY instrument instrument
COPY collector collector
RUN python -m venv /opt/spendfuse
RUN /opt/spendfuse/bin/pip install --no-cache-dir ".[collector]"

FROM ${PYTHON_IMAGE} AS base
RUN useradd --uid 10001 --no-create-home --home-dir /var/lib/spendfuse spendfuse \
    && install -d -o spendfuse -g spendfuse -m 0700 /var/lib/spendfuse
COPY --from=build /opt/spendfuse /opt/spendfuse
ENV PATH=/opt/spendfuse/bin:$PATH PYTHONUNBUFFERED=1 SPENDFUSE_HOME=/var/lib/spendfuse
WORKDIR /var/lib/spendfuse

# A guarded program: the example that compose.yaml runs.
FROM base AS example
RUN /opt/spendfuse/bin/pip install --no-cache-dir "langgraph>=1.0" "langchain-openai>=1.0"
COPY examples /opt/examples
USER 10001:10001
VOLUME /var/lib/spendfuse
CMD ["opentelemetry-instrument", "python", "/opt/examples/support_bot.py"]

FROM base AS collector
USER 10001:10001
VOLUME /var/lib/spendfuse
EXPOSE 4380
HEALTHCHECK --interval=5s --timeout=5s --start-period=60s \
    CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 4380); c.request('GET', '/readyz'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["spendfuse"]
CMD ["serve", "--host", "0.0.0.0"]
