"""The actor of an HTTP connection."""

from uvactor import Actor


class HttpConnection(Actor[object, None]):
    """The actor that `App` handlers run as. Requests arrive through a `Port`, not through `receive`.

    Stopping the actor closes its connection.
    """

    def receive(self, message: object) -> None:
        self.context.log.warning("an HTTP connection actor accepts no messages; ignoring %r", message)
