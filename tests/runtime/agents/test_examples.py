"""The programs in examples/agents."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[3] / "examples" / "agents"


@pytest.mark.parametrize(
    ("name", "output"),
    [
        ("code_agent", r"calling read_file.*The file has \d\d lines, and the date is .*\d\d:\d\d"),
        ("research_team", r"In short: One process.* A message.* A crash"),
        ("backup", r"Noted\.\nreplacing the agent.*503.*You said: The release is on Friday"),
    ],
    ids=["code_agent", "research_team", "backup"],
)
def test_example_runs_without_a_key_and_reports_that_it_is_scripted(name, output):
    done = subprocess.run(
        [sys.executable, "-Werror", EXAMPLES / f"{name}.py"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert re.search(output, done.stdout, re.DOTALL)
    assert re.fullmatch("The model's replies are scripted.*\n", done.stderr)
