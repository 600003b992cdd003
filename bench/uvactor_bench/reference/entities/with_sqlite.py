"""The baseline for a synced write: one SQLite commit per call. Arguments: DIRECTORY write SCALE."""

import json
import sqlite3
import sys
import tempfile
from contextlib import closing

from ..actors.rounds import check_result, generate_timed_rounds

_INCREMENT = "UPDATE counters SET count = count + 1 WHERE key = 'key' RETURNING count"


def main(parent_directory: str, workload: str, scale: str) -> None:
    metrics: dict[str, float] = {}
    with (
        tempfile.TemporaryDirectory(dir=parent_directory) as directory,
        closing(sqlite3.connect(f"{directory}/counters.db", autocommit=True)) as database,
    ):
        database.executescript("""
            PRAGMA journal_mode = WAL;
            PRAGMA synchronous = FULL;
            CREATE TABLE counters (key TEXT PRIMARY KEY, count INTEGER) WITHOUT ROWID;
            INSERT INTO counters VALUES ('key', 0);
        """)
        expected = 0
        for count in generate_timed_rounds(50, float(scale), metrics):
            for _ in range(count):
                expected += 1
                check_result(database.execute(_INCREMENT).fetchall(), [(expected,)])
    print(json.dumps(metrics))


if __name__ == "__main__":
    main(*sys.argv[1:])
