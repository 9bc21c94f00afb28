"""Table declarations, one module for each part of the collector."""
