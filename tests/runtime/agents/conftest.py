"""Fixtures for all agent tests."""

import os

import pytest


@pytest.fixture(autouse=True)
def clear_environment(monkeypatch):
    """Remove the variables that could direct a test to a real server, key or proxy."""
    for name in list(os.environ):
        if name.upper().startswith(("OPENAI_", "SEARXNG_")) or name.upper().endswith("_PROXY"):
            monkeypatch.delenv(name)
