"""Checks for optional dependencies, with an error that states the install command."""

from importlib.util import find_spec


class MissingExtra(ImportError):
    """A feature requires an extra that is not installed. The message is one line with the install command."""


def require(extra: str, *modules: str) -> None:
    """Raise `MissingExtra` unless each of the top-level `modules` can be imported."""
    for module in modules:
        if find_spec(module) is None:
            raise MissingExtra(f"{module} is not installed; run: pip install 'uvactor[{extra}]'", name=module)
