"""A Ray actor on a private Ray instance that uses only loopback. It runs under Python 3.14."""

import os
import tempfile
from pathlib import Path
from typing import Any

import uvloop

from .load import measure_call_rate

_OBJECT_STORE_BYTES = 100 * 2**20


class Counter:
    total = 0

    def add(self, amount: int) -> int:
        self.total += amount
        return self.total


def main(directory: Path) -> None:
    # Without this file in HOME, Ray queries cloud metadata services, even with usage
    # statistics disabled.
    (directory / "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.update(
        HOME=str(directory),
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # on every platform, this restricts Ray to loopback
    )
    import ray  # reads the environment

    ray.init(
        address="local",
        num_cpus=1,
        include_dashboard=False,
        log_to_driver=False,
        object_store_memory=_OBJECT_STORE_BYTES,
        _temp_dir=str(directory),
    )
    try:
        remote_class: Any = ray.remote(Counter)
        counter = remote_class.options(enable_task_events=False).remote()  # only the dashboard uses them
        uvloop.run(measure_call_rate(lambda: counter.add.remote(1)))
    finally:
        ray.shutdown()


if __name__ == "__main__":
    # Ray creates Unix sockets here, and the default temporary path on macOS is too long for them.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as temporary_directory:
        main(Path(temporary_directory))
