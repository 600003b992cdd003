"""The transport between machines, on a NATS broker. Importing its modules requires nats-py."""
