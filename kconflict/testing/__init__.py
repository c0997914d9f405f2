"""Helpers for users' tests."""

from kconflict._retry import fast_retries
from kconflict.testing._fake.server import FakeApiServer
from kconflict.testing._real.server import RealApiServer
from kconflict.testing._server import RecordedRequest

__all__ = ["FakeApiServer", "RealApiServer", "RecordedRequest", "fast_retries"]

# Pickles and reprs name a class by its module, and the private ones may move.
FakeApiServer.__module__ = RealApiServer.__module__ = RecordedRequest.__module__ = __name__
