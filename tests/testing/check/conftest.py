import pytest

from tests.testing.check import programs
from tests.testing.check.programs import Api


@pytest.fixture
def api(server):
    server.load(*programs.OBJECTS)
    return Api(server.url)


@pytest.fixture
def fake_api(fake):
    fake.load(*programs.OBJECTS)
    return Api(fake.url)
