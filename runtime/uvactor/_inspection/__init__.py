"""Lets one process read the state of the actors in another.

While a process has an open `ActorSystem`, a daemon thread waits in `accept` on a Unix socket whose name contains
the process id (`address`, `endpoint`). A client connects and receives one JSON document (`client`, `report`).

    client -> endpoint   the maximum number of actors to report, as one line
    endpoint -> client   `ACKNOWLEDGEMENT` at once, and then the `ProcessReport` up to end-of-file

The thread answers while the event loop is blocked, provided that the blocking call releases the GIL. If it does
not, no acknowledgement arrives, and the client falls back on `faulthandler`, whose signal handler needs no GIL.

The child of a process actor has a similar endpoint, from which its parent's `collector` reads the handler's stack.

`sys.remote_exec` would need no thread, but it requires permission to trace the process, which containers and most
distributions withhold, and it cannot interrupt a blocked main thread.
"""
