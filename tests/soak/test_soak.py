"""Runs the soak test for a few seconds. `make soak` runs it for ten minutes."""

from tests.soak.soak import run_soak


async def test_a_short_soak_passes_every_check():
    checks = await run_soak(seconds=2)
    assert all(check.passed for check in checks), "\n".join(map(str, checks))
