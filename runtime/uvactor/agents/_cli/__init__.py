"""The `uvactor-agent` command."""
