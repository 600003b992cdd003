"""The echo server that `uvactor echo` runs."""

from ._tcp.connection import Connection


class Echo(Connection):
    """A TCP connection that writes all received data back to the peer."""

    def on_data(self, data: bytes) -> None:
        self.write(data)
