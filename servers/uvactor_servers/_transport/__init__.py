"""Sockets, flow control and timeouts, with no knowledge of any application protocol.

`protocol.py` describes the states of a connection and is the place to start reading.
"""
