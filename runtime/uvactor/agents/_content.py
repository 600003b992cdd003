"""Prompts and images, and their encoding as message content."""

import base64
import re
from collections.abc import Iterable

import msgspec

from uvactor.agents._events import JsonObject

_IMAGE_MEDIA_TYPE = re.compile(r"image/[\w.+-]+", re.ASCII)


class Image(msgspec.Struct, frozen=True):
    """An encoded image, for a prompt or a tool's result. `media_type` is, for example, `"image/png"`."""

    data: bytes
    media_type: str

    def __post_init__(self) -> None:
        if not isinstance(self.data, bytes):
            raise TypeError(f"data must be the bytes of an image file, not {type(self.data).__name__}")
        if not self.data:
            raise ValueError("data must not be empty")
        if not _IMAGE_MEDIA_TYPE.fullmatch(self.media_type):
            raise ValueError(f"media_type must have the form 'image/png', not {self.media_type!r}")

    def __repr__(self) -> str:
        return f"<Image {self.media_type}, {len(self.data)} bytes>"


type Prompt = str | list[str | Image]


def validate_prompt(prompt: object) -> None:
    """Raise TypeError or ValueError unless `prompt` is a `Prompt`."""
    for part in prompt if isinstance(prompt, list) else [prompt]:
        if not isinstance(part, str) and not (isinstance(part, Image) and part is not prompt):
            raise TypeError(f"prompt must be a str or a list of str and Image; got {type(part).__name__}")
    if prompt == []:
        raise ValueError("prompt must not be an empty list")


def encode_parts(parts: Iterable[str | Image]) -> list[JsonObject]:
    """Return `parts` as Chat Completions content parts, with each image as a data URL."""
    return [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {
            "type": "image_url",
            "image_url": {"url": f"data:{part.media_type};base64,{base64.b64encode(part.data).decode()}"},
        }
        for part in parts
    ]


def get_message_text(message: JsonObject, image_placeholder: str = "[image]") -> str:
    """Return the content of `message` as text, with `image_placeholder` for each image."""
    content = message.get("content") or ""
    if isinstance(content, str):
        return content
    return "\n".join(part.get("text", image_placeholder) for part in content)
