"""Argument parsing and terminal output of the `uvactor` command."""
