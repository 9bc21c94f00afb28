"""OTLP/HTTP bodies."""

JSON = "application/json"
PROTOBUF = "application/x-protobuf"
