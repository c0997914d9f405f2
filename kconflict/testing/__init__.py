"""Helpers for users' unit tests."""

from kconflict._retry import fast_retries
from kconflict.testing._server import FakeApiServer, RecordedRequest

__all__ = ["FakeApiServer", "RecordedRequest", "fast_retries"]
