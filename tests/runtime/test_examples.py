"""The output of the programs in examples/actors."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from uvactor.testing import run_virtual

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples" / "actors"

EXPECTED_OUTPUT = {
    "orchestrator.py": [
        "[orchestrator] sending stressed",
        "[worker] reversing stressed",
        "[orchestrator] received desserts",
        "[orchestrator] sending drawer",
        "[worker] reversing drawer",
        "[orchestrator] received reward",
        "['desserts', 'reward']",
    ],
    "backup.py": ["the primary job timed out", "quote from the cache"],
    "fan_out.py": ["['mail', 'mailbox', 'main']"],
    "crawler.py": ["retrying /flaky", "['/', '/about', '/blog', '/docs', '/docs/api', '/flaky', '/hidden']"],
}
# The output of these examples depends on timing, so they run on the virtual clock.
EXPECTED_VIRTUAL_TIME_OUTPUT = {
    "pool.py": ["[0, 1, 4, 9, 16, 25, 36, 49, 64, 81] in 0.1 s"],
    "batcher.py": ["batch of 4", "batch of 4", "batch of 2", "[1, 2, 3, 4, 5, 6, 7, 8, 9, 10]"],
}


@pytest.mark.parametrize("example", sorted(path.name for path in EXAMPLES_DIRECTORY.glob("*.py")))
def test_the_example_prints_the_expected_output(example, capsys):
    path = str(EXAMPLES_DIRECTORY / example)
    if example in EXPECTED_VIRTUAL_TIME_OUTPUT:
        run_virtual(runpy.run_path(path)["main"]())
        assert capsys.readouterr().out.splitlines() == EXPECTED_VIRTUAL_TIME_OUTPUT[example]
    else:
        completed_process = subprocess.run([sys.executable, path], capture_output=True, text=True, check=True)
        assert completed_process.stdout.splitlines() == EXPECTED_OUTPUT[example]
