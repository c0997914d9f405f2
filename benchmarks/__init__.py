"""Measurements against a real API server. See docs/benchmarks.md."""
