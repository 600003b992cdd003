"""The applications that the gate runs on both builds.

Each is loaded as a top-level module and imports only uvactor's public API, so that both sides run the same
application, whatever the base commit's copy of this package contains.
"""
