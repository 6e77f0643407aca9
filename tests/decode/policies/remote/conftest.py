import time
from types import SimpleNamespace

import pytest

from tests.support.mock_server import mock_server
from valuetree.runtime import endpoint


@pytest.fixture
def server(monkeypatch):
    monkeypatch.delenv("VALUETREE_SERVER_KEY", raising=False)
    with mock_server() as running:
        yield running


@pytest.fixture
def waits(monkeypatch):
    """The back-offs, which are noted instead of slept."""
    noted = []
    clock = SimpleNamespace(sleep=noted.append, monotonic=time.monotonic)
    monkeypatch.setattr(endpoint, "time", clock)
    return noted
