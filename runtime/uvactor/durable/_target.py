# Compiled by mypyc.
"""What a proxy addresses."""

from typing import Any, final

from ._call import INVOKE, Call
from ._encoding.method import Method
from ._hosting.host import Host
from ._keys import check_name, compute_shard_index


@final
class Target:
    """A key, with the options of the calls to it. Raises `TypeError` or `ValueError` if a name is invalid."""

    def __init__(self, host: Host, key: Any, idempotency_key: Any, timeout: Any) -> None:
        check_name("key", key)
        if idempotency_key is not None:
            check_name("idempotency_key", idempotency_key)
        self.key: str = key
        self._host = host
        self._shard_index = compute_shard_index(self.key)
        self._idempotency_key: str | None = idempotency_key
        self._timeout = float(timeout)

    def create_call(self, method: Method, args: tuple[object, ...], kwargs: dict[str, object]) -> Call:
        """Return a call of `method` with a copy of the arguments."""
        payload = method.encode_arguments(args, kwargs)
        self._host.check_message_size("the argument list", payload)
        call = Call(INVOKE, method.type_name, self.key, self._shard_index, method.name, payload)
        call.idempotency_key = self._idempotency_key
        call.timeout = self._timeout
        return call
