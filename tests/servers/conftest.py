"""Fixtures shared by the server tests."""

from functools import partial

import pytest

from tests.servers import wire
from tests.servers.http2_clients import TranslatingClient


@pytest.fixture(params=["HTTP/1.1", "HTTP/2"])
def http_version(request, monkeypatch):
    """Run a test over each version. For HTTP/2, the harness's clients translate requests into streams."""
    if request.param == "HTTP/2":
        monkeypatch.setattr(wire, "serve", partial(wire.serve, http2=True))
        monkeypatch.setattr(wire, "Client", TranslatingClient)
