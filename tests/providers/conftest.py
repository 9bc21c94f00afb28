import pytest

from tests.support.canned import CannedServer


@pytest.fixture
def server():
    with CannedServer() as canned:
        yield canned
