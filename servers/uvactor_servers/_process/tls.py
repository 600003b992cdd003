"""Creates the TLS context that the `--ssl-*` flags describe."""

import ssl

from .._errors import StartupError
from .config import Config


def create_tls_context(config: Config) -> ssl.SSLContext | None:
    """Return the server's TLS context, or None without `ssl_certfile`. Raises `StartupError` for a bad file."""
    if config.ssl_certfile is None:
        return None
    for path in (config.ssl_certfile, config.ssl_keyfile, config.ssl_ca_certs):
        try:
            if path is not None:
                open(path, "rb").close()  # OpenSSL's errors do not name the file
        except OSError as error:
            raise StartupError(f"cannot read {path!r} for TLS: {error.strerror}") from error

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    _load_certificate(context, config.ssl_certfile, config.ssl_keyfile, config.ssl_keyfile_password)
    context.verify_mode = config.ssl_cert_reqs
    if config.ssl_ca_certs is not None:
        try:
            context.load_verify_locations(config.ssl_ca_certs)
        except ssl.SSLError as error:
            raise StartupError(
                f"--ssl-ca-certs {config.ssl_ca_certs!r} has no valid PEM certificate"
            ) from error
    if config.ssl_ciphers:
        try:
            context.set_ciphers(config.ssl_ciphers)
        except ssl.SSLError as error:
            raise StartupError(f"--ssl-ciphers {config.ssl_ciphers!r} selects no TLS 1.2 cipher") from error
    return context


def _load_certificate(
    context: ssl.SSLContext, certfile: str, keyfile: str | None, password: str | None
) -> None:
    def get_password() -> str:
        # Without this callback, OpenSSL would prompt on the terminal.
        if password is None:
            raise StartupError(f"the key in {keyfile or certfile!r} is encrypted; set --ssl-keyfile-password")
        return password

    try:
        context.load_cert_chain(certfile, keyfile, get_password)
    except ssl.SSLError as error:
        reason = (
            "the key does not match the certificate"
            if error.reason == "KEY_VALUES_MISMATCH"
            else f"expected a PEM certificate, its private key and its password if any ({error.reason or 'bad PEM'})"
        )
        files = f"{certfile!r} and {keyfile!r}" if keyfile else repr(certfile)
        raise StartupError(f"cannot use {files} for TLS: {reason}") from error
