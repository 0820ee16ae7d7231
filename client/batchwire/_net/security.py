"""A dataset's token and TLS settings."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import grpc

from batchwire_proto import credentials
from batchwire_proto.errors import OptionError

Tls = bool | str | os.PathLike[str] | Mapping[str, str | os.PathLike[str]] | None


class Security:
    """The token and the TLS credentials with which a dataset connects."""

    def __init__(self, token: str | None, tls: Tls) -> None:
        self._arguments = token, tls
        found = _token(token)
        self.metadata = () if found is None else (("authorization", f"Bearer {found}"),)
        files = _tls_files(tls)
        self.credentials = None if files is None else grpc.ssl_channel_credentials(*files)
        # Equal for any two that a server cannot tell apart.
        self.identity = found, files

    def __reduce__(self) -> tuple[Any, ...]:
        """A token from the environment is not pickled, but read again."""
        return Security, self._arguments


def _token(given: str | None) -> str | None:
    if given is not None:
        return credentials.checked_token(given, "token=")
    if path := os.environ.get("BATCHWIRE_TOKEN_FILE"):
        content = credentials.read(Path(path), "BATCHWIRE_TOKEN_FILE").decode(errors="replace")
        return credentials.checked_token(content, "BATCHWIRE_TOKEN_FILE")
    found = os.environ.get("BATCHWIRE_TOKEN")
    return credentials.checked_token(found, "BATCHWIRE_TOKEN") if found else None


def _tls_files(tls: Tls) -> tuple[bytes | None, ...] | None:
    """The authority, the key and the certificate, or None for no TLS."""
    if tls is None or isinstance(tls, bool):
        return () if tls else None
    given = tls if isinstance(tls, Mapping) else {"ca": tls}
    paths = {key: Path(path) for key, path in given.items() if isinstance(path, str | os.PathLike)}
    known = len(paths) == len(given) and paths.keys() <= {"ca", "cert", "key"}
    if not known or ("cert" in paths) != ("key" in paths):
        raise OptionError(
            "tls must be True, the path of a CA certificate, or a dict of the paths 'ca' and, "
            "for mutual TLS, both 'cert' and 'key'."
        )
    if "ca" in paths:
        credentials.check_authority(paths["ca"], "tls=")
    if "cert" in paths:
        credentials.check_pair(paths["cert"], paths["key"], "tls['cert'] and tls['key']")
    files = {name: path.read_bytes() for name, path in paths.items()}
    return tuple(map(files.get, ("ca", "key", "cert")))
