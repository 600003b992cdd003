"""The long fault-injection run of `make soak`, on both stores at once, with the default timeouts."""

import argparse
import asyncio
import random
import sys

import uvactor
from tests.runtime.durable.fault_injection.run import FAULTS, run_with_faults


async def run_all(seed, seconds):
    reports = await asyncio.gather(*(run_with_faults(kind, seed, seconds=seconds) for kind in FAULTS))
    for kind, report in zip(FAULTS, reports, strict=True):
        print(
            f"{kind}, seed {seed}: {len(report.violations)} violations", *report.violations[:20], sep="\n  "
        )
        print(f"  calls: {dict(report.outcome_counts)}\n  faults: {dict(report.fault_counts)}")
    return any(report.violations for report in reports)


parser = argparse.ArgumentParser()
parser.add_argument("--seconds", type=float, default=600)
parser.add_argument("--seed", type=int, default=random.randrange(10**6))
options = parser.parse_args()
sys.exit(uvactor.run(run_all(options.seed, options.seconds)))
