"""Rules tried on calls that are past or made up: tests, backtests and suggestions."""
