"""Run this suite alone, in alternating rounds. The arguments are those of `uvactor-bench run`."""

import sys

from uvactor_bench.__main__ import main

if __name__ == "__main__":
    sys.argv[1:1] = ["run", "--scenario", "isolation"]
    main()
