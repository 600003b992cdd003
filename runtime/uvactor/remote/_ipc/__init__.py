"""The transport between the processes of one machine, on Unix sockets."""
