"""Calls and runs as OpenTelemetry spans and metrics."""
