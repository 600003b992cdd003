"""Selection of the model, its server and its key: from flags, then the environment, then `.env`.

The current directory may be an untrusted repository, so a server that only its `.env` file names never
receives a key from the environment.
"""

import os
from collections.abc import Callable
from pathlib import Path

import dotenv

from uvactor.agents._model.client import URL_VARIABLE, Model
from uvactor.agents._redaction import KEY_VARIABLE, redact_text, register_key

MODEL_VARIABLE = "OPENAI_MODEL"


def create_model(name: str | None, base_url: str | None, print_notice: Callable[[str], object]) -> Model:
    """Create the model, with defaults for the omitted flags. Raises ValueError if a setting is missing."""
    file_values = _read_dotenv(Path(".env"), print_notice)
    register_key(file_values.get(KEY_VARIABLE, ""))

    def get_file_value(variable: str) -> str:
        value = file_values.get(variable, "")
        if "${" in value:
            raise ValueError(f"{variable} in .env uses ${{...}}, which is not expanded; use a literal value")
        return value

    name = name or os.environ.get(MODEL_VARIABLE) or get_file_value(MODEL_VARIABLE)
    if not name:
        raise ValueError(f"no model is configured: pass --model or set {MODEL_VARIABLE}")
    environment_key = os.environ.get(KEY_VARIABLE)
    if base_url := base_url or os.environ.get(URL_VARIABLE):
        return Model(name, base_url, environment_key or get_file_value(KEY_VARIABLE))

    if not (base_url := get_file_value(URL_VARIABLE)):
        raise ValueError(f"no model server is configured: pass --base-url or set {URL_VARIABLE}")
    key = get_file_value(KEY_VARIABLE)
    model = Model(name, base_url, key)
    suffix = f", without the environment's {KEY_VARIABLE}" if environment_key and not key else ""
    print_notice(redact_text(f"using the server from .env, {base_url}{suffix}"))
    return model


def _read_dotenv(path: Path, print_notice: Callable[[str], object]) -> dict[str, str]:
    if not path.is_file():  # `.env` is also a common name for a virtual environment.
        return {}
    try:
        # With interpolation, the file could copy a key from the environment into its own URL or key.
        values = dotenv.dotenv_values(path, encoding="utf-8-sig", interpolate=False)
    except (OSError, UnicodeError) as error:  # The file may belong to another program.
        print_notice(
            f"ignoring {path}: {error.strerror if isinstance(error, OSError) else 'save it as UTF-8'}"
        )
        return {}
    return {name: value.strip() for name, value in values.items() if value}
