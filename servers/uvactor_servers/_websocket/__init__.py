"""The WebSocket protocol (RFC 6455), shared by `App` routes and ASGI applications.

    handshake.py  validates the upgrade request and creates the session
    frames.py     parses and serializes frames
    session.py    messages, flow control, pings and the closing handshake
    origins.py    the Origin check of `App` routes

The optional `websockets` library validates the handshake, and unmasks and compresses payloads.
Only origins.py can be imported without it.
"""
