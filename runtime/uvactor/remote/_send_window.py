"""Flow control on the calling node: a bound on the unanswered calls to one name."""

from collections import OrderedDict
from typing import Final

from ._call import Call
from ._transport import Transport

# The capacity of a default mailbox, and half of what a NATS server buffers for a connection before it
# disconnects it as a slow consumer.
MAX_IN_FLIGHT_CALLS: Final = 100_000
MAX_IN_FLIGHT_BYTES: Final = 32 * 2**20


class SendWindow:
    """The pending calls to one name. Calls beyond the limits wait here in FIFO order."""

    def __init__(self, name: str, transport: Transport) -> None:
        self.name = name
        self.in_flight_calls: dict[int, Call] = {}
        self.in_flight_bytes = 0
        self.waiting_calls: OrderedDict[int, Call] | None = None
        self._transport = transport

    def has_capacity(self) -> bool:
        """Return whether another call can be sent now. If so, no call is waiting."""
        return len(self.in_flight_calls) < MAX_IN_FLIGHT_CALLS and self.in_flight_bytes < MAX_IN_FLIGHT_BYTES

    def add_call(self, call: Call) -> None:
        """Pass `call` to the transport, or queue it until the window has capacity."""
        if self.has_capacity():
            self.in_flight_calls[call.id] = call
            self.in_flight_bytes += len(call.payload)
            self._transport.send_call(call)
        else:
            if self.waiting_calls is None:
                self.waiting_calls = OrderedDict()
            self.waiting_calls[call.id] = call

    def remove_call(self, call: Call) -> None:
        """Remove `call`, and send the waiting calls that now fit."""
        waiting_calls = self.waiting_calls
        if self.in_flight_calls.pop(call.id, None) is not None:
            self.in_flight_bytes -= len(call.payload)
            while waiting_calls and self.has_capacity():
                self.add_call(waiting_calls.popitem(last=False)[1])
        elif waiting_calls is not None:
            del waiting_calls[call.id]
