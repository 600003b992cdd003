"""Removal of API keys from text and from the environment of child processes.

Keys are registered process-wide and permanently, because one agent's tool can read the key of another
agent's model. The cost of redaction depends on the length of the text, not on the number of keys.
"""

import bisect
import os
import re
import threading
from typing import cast

KEY_VARIABLE = "OPENAI_API_KEY"
KEY_MASK = "[API key]"

_MIN_KEY_LENGTH = 5
# Local servers take placeholders such as "ollama" or "EMPTY", and masking one would corrupt ordinary text.
# A real key is therefore either long, or a mix of letters and digits like LiteLLM's "sk-1234".
_REAL_KEY = re.compile(r".{8,}|(?=.*\d)(?=.*[a-zA-Z]).{5,}")
_LONG_PLACEHOLDER = re.compile(
    r"(sk-)?(anything|whatever|placeholder|required|lm.?studio|llama.?cpp|not?.?(key.?)?(needed|required|used))",
    re.IGNORECASE,
)
_SECRET_VARIABLE_NAME = re.compile(r"API_?KEY|(^|_)(KEY|TOKEN|SECRET|PASSWORD)(_|$)", re.IGNORECASE)


class KeyIndex:
    """A set of API keys that can be searched for in one pass over a text.

    A regular expression finds candidate positions: it has one character class for each of the first five
    characters of the keys. Each candidate then costs one set lookup for each distinct key length.
    """

    def __init__(self) -> None:
        self._keys: set[str] = set()
        self._sorted_keys: list[str] = []
        self._descending_lengths: list[int] = []
        self._prefix_characters: list[set[str]] = [set() for _ in range(_MIN_KEY_LENGTH)]
        self._candidate_pattern = re.compile(r"(?!)")
        self._lock = threading.Lock()

    def add_key(self, key: str) -> None:
        """Add `key`, which has at least `_MIN_KEY_LENGTH` characters."""
        with self._lock:
            if key in self._keys:
                return
            self._keys.add(key)
            bisect.insort(self._sorted_keys, key)
            self._descending_lengths = sorted({*self._descending_lengths, len(key)}, reverse=True)
            for characters, character in zip(self._prefix_characters, key, strict=False):
                characters.add(character)
            first, *rest = (f"[{re.escape(''.join(sorted(each)))}]" for each in self._prefix_characters)
            # The end of the text matches at any later position, since the next chunk may complete the key.
            self._candidate_pattern = re.compile(first + "".join(rf"(?:{each}|\Z)" for each in rest))

    def mask_keys(self, text: str, is_complete: bool) -> tuple[str, str]:
        """Return `text` with its keys masked, and the withheld suffix that may be the start of a key.

        The suffix is empty if `is_complete` is true.
        """
        output = []
        copied_end = position = 0
        end = len(text)
        while match := self._candidate_pattern.search(text, position):
            start = match.start()
            if not is_complete and self._is_key_prefix(text[start : start + self._descending_lengths[0]]):
                end = start
                break
            position = start + 1
            for length in self._descending_lengths:  # Longest first: one key may be a prefix of another.
                if (candidate := text[start : start + length]) in self._keys:
                    output += [text[copied_end:start], KEY_MASK]
                    copied_end = position = start + len(candidate)
                    break
        return "".join([*output, text[copied_end:end]]), text[end:]

    def _is_key_prefix(self, text: str) -> bool:
        """Return True if a longer key starts with `text`."""
        index = bisect.bisect_right(self._sorted_keys, text)
        return index < len(self._sorted_keys) and self._sorted_keys[index].startswith(text)


_key_index = KeyIndex()


def register_key(key: str) -> None:
    """Mask `key` in all later redactions, unless it is a placeholder."""
    key = key.strip()
    if _REAL_KEY.fullmatch(key) and not _LONG_PLACEHOLDER.fullmatch(key):
        _key_index.add_key(key)


def redact_text(text: str) -> str:
    """Replace each registered key in `text` with `KEY_MASK`."""
    return _key_index.mask_keys(text, is_complete=True)[0]


def redact_partial_text(text: str) -> tuple[str, str]:
    """Split incomplete `text` into a redacted prefix, and a suffix that may be the start of a key."""
    return _key_index.mask_keys(text, is_complete=False)


def redact_json[Value](value: Value) -> Value:
    """Return a copy of a decoded JSON value with every string redacted."""
    match value:
        case str():
            return cast(Value, redact_text(value))
        case list():
            return cast(Value, [redact_json(item) for item in value])
        case dict():
            return cast(Value, {redact_text(name): redact_json(item) for name, item in value.items()})
    return value


def replace_surrogates(text: str) -> str:
    """Replace lone surrogates, which come from undecodable file names and can't be encoded, with `?`."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def build_child_environment() -> dict[str, str]:
    """Return `os.environ` without the variables that contain a key or have the name of a secret."""
    register_key(os.environ.get(KEY_VARIABLE, ""))
    return {
        name: value
        for name, value in os.environ.items()
        if not _SECRET_VARIABLE_NAME.search(name) and redact_text(value) == value
    }
