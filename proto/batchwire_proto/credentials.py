"""Checking tokens and TLS files, with errors that never quote a secret."""

import ssl
from pathlib import Path

from batchwire_proto.errors import OptionError


def read(path: Path, option: str) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise OptionError(f"Cannot read {path}, given as {option}: {error.strerror}.") from None


def checked_token(token: object, option: str) -> str:
    """Gives a token without the white space around it, such as a file's final newline."""
    text = token.strip() if isinstance(token, str) else ""
    if not text or not text.isascii() or not text.isprintable() or len(text) > 4096:
        raise OptionError(f"The token in {option} must be 1 to 4096 printable ASCII characters.")
    return text


def check_pair(cert: Path, key: Path, options: str) -> None:
    read(cert, options), read(key, options)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(cert, key, password=lambda: "")
    except ssl.SSLError as error:
        raise OptionError(
            f"{options} must be a PEM certificate and its unencrypted key, "
            f"which {cert} and {key} are not ({error.reason or 'unreadable'})."
        ) from None


def check_authority(path: Path, option: str) -> None:
    read(path, option)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_verify_locations(path)
    except ssl.SSLError:
        raise OptionError(f"{option} must hold PEM certificates, which {path} does not.") from None
