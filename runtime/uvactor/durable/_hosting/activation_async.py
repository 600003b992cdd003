"""The coroutines of `activation.py`."""

from .._call import RETURNED
from .._encoding.tagged import decode_exception
from .activation import Activation


async def wait_for_commit(activation: Activation) -> None:
    """Wait until the entity's writes so far are on disk. Raises `StateError` or `OutcomeUnknown` if one fails."""
    status, result = await activation.create_commit_future()
    if status != RETURNED:
        raise decode_exception(result)
