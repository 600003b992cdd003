"""Entry points for commands that need an extra."""

import sys

from uvactor.extras import MissingExtra


def run_agent_command() -> None:
    """Run `uvactor-agent`, or exit with the install command if its extra is missing."""
    try:
        from uvactor.agents._cli.main import main
    except MissingExtra as error:
        sys.exit(f"uvactor-agent: {error}")
    main()
