"""HTTP/2 (RFC 9113), behind the same `HttpStream` interface as HTTP/1.

    negotiation.py  chooses the HTTP version of a new connection
    protocol.py     one connection: frames, floods, timeouts and shutdown
    fields.py       converts between HTTP/2 header lists and the version-independent classes
    scheduler.py    decides when, and as which actor, the handler of each stream runs
    stream.py       one request: response framing and flow control

The optional ngh2 library implements framing, HPACK and the protocol's state machine. Only protocol.py imports it.
"""
