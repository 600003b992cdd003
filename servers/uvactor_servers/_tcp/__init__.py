"""Plain TCP: each connection is an instance of the user's `Connection` class."""
