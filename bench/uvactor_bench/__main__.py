"""The entry point of `uvactor-bench`."""

import io
import signal
import sys

from uvactor.extras import MissingExtra, require

lazy from ._cli import cli


def main() -> None:
    """Run the command line, or exit with one line if the `bench` extra is missing."""
    try:
        require("bench", "hdrh", "matplotlib", "rich", "markdown_it", "psutil")
    except MissingExtra as error:
        sys.exit(f"Error: {error}")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # the tables contain µ and †, which not every locale encodes
    # Unwind the stack as Ctrl-C does, so that the servers are killed too.
    for signal_number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(signal_number) is signal.SIG_DFL:
            signal.signal(signal_number, lambda number, frame: sys.exit(128 + number))
    cli(prog_name="uvactor-bench")


if __name__ == "__main__":
    main()
