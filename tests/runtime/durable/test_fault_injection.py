"""The guarantees hold on real processes under faults, and the checker notices when they don't."""

import re
import shutil
import subprocess
import sys

import pytest

from tests.runtime.durable.fault_injection.checker import find_violations
from tests.runtime.durable.fault_injection.run import ROOT, run_with_faults
from tests.runtime.durable.fault_injection.worker import LedgerState

TIME_SCALE = 0.25


@pytest.mark.timeout(240)
@pytest.mark.parametrize("store_kind", ["sqlite", "postgres"])
async def test_no_fault_breaks_the_guarantees(store_kind):
    report = await run_with_faults(store_kind, seed=1, time_scale=TIME_SCALE)
    assert report.violations == []


@pytest.mark.parametrize(
    ("mutation", "fault"), [("no-output-gate", "kill_worker"), ("no-version-check", "freeze_worker")]
)
async def test_the_checker_fails_without_a_safeguard(mutation, fault):
    for seed in range(10):  # a fault may hit no call
        report = await run_with_faults(
            "sqlite", seed, faults=[fault] * 2, time_scale=TIME_SCALE, mutation=mutation
        )
        if any("acknowledged and is lost" in violation for violation in report.violations):
            return
    pytest.fail(f"the checker found no lost write with {mutation}")


def test_the_checker_finds_a_stale_read():
    records = [
        {"event": "start", "call_id": "write", "key": "a", "kind": "append", "time": 0},
        {"event": "returned", "call_id": "write", "result": 1, "time": 1},
        {"event": "start", "call_id": "read", "key": "a", "kind": "read", "time": 2},
        {"event": "returned", "call_id": "read", "result": [0, None], "time": 3},
    ]
    violations = find_violations(records, {"a": LedgerState(["write"])})
    assert violations == ["key a: write ended before read began, but took effect after it"]


TRACED_PROGRAM = """
import os, sys, uvactor
from tests.runtime.durable.support import Counter, Store

async def main():
    async with Store(sys.argv[1]).open_node(Counter) as entities:
        for _ in range(20):
            os.write(1, b"call")
            await entities.get_proxy(Counter, "a").add()
            os.write(1, b"reply")

uvactor.run(main())
"""


def test_each_reply_follows_the_sync_of_its_write(tmp_path):
    if not shutil.which("strace") or subprocess.run(["strace", "true"], capture_output=True).returncode:
        pytest.skip("strace is missing, or may not trace")
    # With --successful-only, strace prints each system call whole, in the order in which they return.
    tracer = ["strace", "-f", "-y", "--successful-only", "-e", "trace=pwrite64,fsync,fdatasync,write"]
    program = [sys.executable, "-c", TRACED_PROGRAM, tmp_path / "entities.db"]
    subprocess.run([*tracer, "-o", tmp_path / "trace", *program], cwd=ROOT, check=True, capture_output=True)
    pattern = r'(pwrite64|sync)\(\d+<[^>]*-wal>|write\(1<[^>]*>, "(call|reply)"'
    steps = " ".join(map("".join, re.findall(pattern, (tmp_path / "trace").read_text())))
    assert len(re.findall(r"call (?:pwrite64 |sync )*pwrite64 sync reply", steps)) == 20
