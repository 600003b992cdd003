"""Conversion of a tool's return value to the text and images that the model receives."""

from contextlib import suppress
from typing import Literal

import pydantic_core

from uvactor.agents._content import Image
from uvactor.agents._redaction import redact_partial_text

MAX_RESULT_LENGTH = 50_000

_BYTES_MODES: tuple[Literal["utf8", "base64"], ...] = ("utf8", "base64")


def format_result(result: object) -> tuple[str, list[Image]]:
    """Return the text of `result`, and the images that it contains. The text has a label for each image."""
    if isinstance(result, str):
        return result, []
    if isinstance(result, bytes | bytearray):
        try:
            return result.decode(), []
        except UnicodeError:
            return f"[{len(result)} bytes of binary data, which can't be shown as text]", []

    images: list[Image] = []

    def convert_to_text(value: object) -> str:
        if not isinstance(value, Image):
            return str(value)
        images.append(value)
        return f"[image {len(images)}]"

    parts = result if isinstance(result, list | tuple) else [result]
    if all(isinstance(part, str | Image) for part in parts) and any(
        isinstance(part, Image) for part in parts
    ):
        return "\n".join(map(convert_to_text, parts)), images
    for bytes_mode in _BYTES_MODES:
        with suppress(pydantic_core.PydanticSerializationError):
            return pydantic_core.to_json(
                result, bytes_mode=bytes_mode, fallback=convert_to_text
            ).decode(), images
        images.clear()
    return repr(result), []  # The tool has succeeded, and must not be reported as failed.


def truncate_result(text: str) -> str:
    """Return `text`, or its first `MAX_RESULT_LENGTH` characters and a notice if it is longer."""
    if len(text) <= MAX_RESULT_LENGTH:
        return text
    return f"{slice_text(text, MAX_RESULT_LENGTH)}\n[truncated: the result exceeds {MAX_RESULT_LENGTH:,} characters]"


def slice_text(text: str, length: int) -> str:
    """Return the first `length` characters of `text`, or fewer if the slice would end inside an API key."""
    _, partial_key = redact_partial_text(text[:length])
    return text[: length - len(partial_key)] if len(text) > length and len(partial_key) > 1 else text[:length]
