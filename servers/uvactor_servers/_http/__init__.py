"""HTTP semantics, independent of the protocol version and of the application interface.

    _http1, _http2  --HttpStream-->  HttpService.handle_request  -->  _app, _asgi

A protocol parses a `RequestMessage`, wraps it in its subclass of `HttpStream`, and passes that to the
service. The application reads the body and writes the response through the stream alone.
"""
