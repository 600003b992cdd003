"""Classification of failed model requests: the message, and whether and when to retry."""

import email.utils
import re
import time
from collections.abc import Mapping
from contextlib import suppress

import msgspec

from uvactor.agents._redaction import redact_text

# The exceptions that processing JSON of an unexpected shape raises.
MALFORMED_JSON_ERRORS = (msgspec.DecodeError, ValueError, TypeError, AttributeError, RecursionError)

_MAX_RETRY_AFTER = 120.0
_MAX_EXCERPT_LENGTH = 500
_DECIMAL_NUMBER = re.compile(r"\d+(\.\d+)?", re.ASCII)
# There is no standard error code. These are the words of OpenAI, vLLM, llama.cpp, LM Studio, Anthropic,
# Gemini, Bedrock, Mistral, xAI and TGI.
_CONTEXT_OVERFLOW = re.compile(
    rb"context.?(length|size|window|limit|overflow)|max(imum)?.(model|prompt|input|sequence).len|too many.{,20}tokens"
    rb"|(prompt|input|request|messages?|conversation)\b.{,40}too (long|large)|reduce the length|token.?limit"
    rb"|tokens?\b.{,60}(exceed|must be <=)|exceed.{,60}(tokens?|context)\b",
    re.IGNORECASE,
)


class AttemptFailed(Exception):
    """One attempt at a request failed. `retry_delay` is the delay that the server requested, if any."""

    def __init__(
        self,
        message: str,
        *,
        is_retryable: bool,
        status: int | None = None,
        retry_delay: float | None = None,
        is_context_overflow: bool = False,
    ) -> None:
        super().__init__(message)
        self.is_retryable = is_retryable
        self.status = status
        self.retry_delay = retry_delay
        self.is_context_overflow = is_context_overflow


def classify_http_error(status: int, reason: str, headers: Mapping[str, str], body: bytes) -> AttemptFailed:
    """Return the failure for a response whose `status` is 300 or above."""
    if status < 400:
        location = format_excerpt(headers.get("Location", "no location"))
        return AttemptFailed(f"HTTP {status}: redirected to {location}", is_retryable=False, status=status)
    failure = _classify_error(f"HTTP {status}: {extract_error_message(body) or reason}", status, body)
    if (should_retry := headers.get("X-Should-Retry")) in ("true", "false"):
        failure.is_retryable = should_retry == "true"
    failure.retry_delay = parse_retry_delay(headers)
    if failure.is_retryable and (delay := failure.retry_delay or 0) > _MAX_RETRY_AFTER:
        message = f"{failure} (Retry-After is {delay:.0f} s, above the limit of {_MAX_RETRY_AFTER:.0f} s)"
        return AttemptFailed(message, is_retryable=False, status=status)
    return failure


def classify_embedded_error(body: bytes) -> AttemptFailed:
    """Return the failure for an error object in a response or stream whose HTTP status was 200."""
    status = None
    with suppress(*MALFORMED_JSON_ERRORS):
        match msgspec.json.decode(body):
            case {"error": {"code": int() | str() as code}} | {"code": code} if 400 <= int(code) < 600:
                status = int(code)
    return _classify_error(extract_error_message(body), status, body)


def _classify_error(message: str, status: int | None, body: bytes) -> AttemptFailed:
    # A 429 mentions token limits too, but refers to a rate limit.
    is_overflow = status == 413 or (status in (None, 400, 422, 500) and bool(_CONTEXT_OVERFLOW.search(body)))
    if status is None:
        is_transient = b"invalid_request_error" not in body
    else:
        is_transient = status in (408, 409, 429) or status >= 500
    is_retryable = is_transient and not is_overflow and b"insufficient_quota" not in body
    return AttemptFailed(message, is_retryable=is_retryable, status=status, is_context_overflow=is_overflow)


def parse_retry_delay(headers: Mapping[str, str]) -> float | None:
    """Return the seconds that `Retry-After-Ms` or `Retry-After` specifies, or None if neither is valid."""
    if _DECIMAL_NUMBER.fullmatch(milliseconds := headers.get("Retry-After-Ms", "")):
        return float(milliseconds) / 1000
    if _DECIMAL_NUMBER.fullmatch(retry_after := headers.get("Retry-After", "")):
        return float(retry_after)
    with suppress(ValueError, OverflowError):
        if date := email.utils.parsedate_tz(retry_after):
            return max(0.0, email.utils.mktime_tz(date) - time.time())
    return None


def extract_error_message(body: bytes) -> str:
    """Return an excerpt of the message in a JSON error `body`, or else of the body itself."""
    with suppress(*MALFORMED_JSON_ERRORS):
        match msgspec.json.decode(body):
            case {"error": {"message": str(text)}} | {"error": str(text)} | {"message": str(text)}:
                return format_excerpt(text)
    return format_excerpt(body.decode(errors="replace"))


def format_excerpt(text: str) -> str:
    """Return the start of `text` on one line. Redaction comes first, since truncation could split a key."""
    return " ".join(redact_text(text)[:_MAX_EXCERPT_LENGTH].split())
