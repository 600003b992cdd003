"""The access log: one line for each response, in uvicorn's format."""

import logging
from urllib.parse import quote

from .._transport.sockets import Address, format_address
from .message import RequestMessage

_log = logging.getLogger("uvactor.access")
# All other characters are percent-encoded, so that a client cannot inject lines, fields or terminal escapes.
_SAFE_CHARACTERS = "%/:?#[]@!$&'()*+,;="


def log_access(client: Address | None, request: RequestMessage, status: int, duration: float) -> None:
    """Log a response whose head was written `duration` seconds after its request was dispatched."""
    address = quote(format_address(*client), _SAFE_CHARACTERS) if client else "-"
    method = request.method or "-"
    path = quote(request.get_raw_path(), _SAFE_CHARACTERS)
    _log.info(
        '%s - "%s %s HTTP/%s" %d',
        address,
        method,
        quote(request.target, _SAFE_CHARACTERS) or "-",
        request.http_version,
        status,
        extra={"client": address, "method": method, "path": path, "status": status, "duration": duration},
    )
