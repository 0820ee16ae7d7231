"""A dataset's token and TLS settings."""

import contextlib
import os
import pkgutil
import socket
import ssl
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import grpc

from batchwire_proto import credentials
from batchwire_proto.errors import OptionError

Tls = bool | str | os.PathLike[str] | Mapping[str, str | os.PathLike[str]] | None

_HANDSHAKE_SECONDS = 1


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
        self._authority = files[0] if files else None

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles only the arguments, so that a token from the environment is read again."""
        return Security, self._arguments

    def certificate_fault(self, address: tuple[str, int], name: str) -> str | None:
        """Why a server's certificate is not valid for `name`, if a TLS handshake shows that.

        gRPC reports a bad certificate with the same status as a server that is down.
        """
        if self.credentials is None:
            return None
        try:
            with socket.create_connection(address, _HANDSHAKE_SECONDS) as connected:
                context = _lenient_context(self._authority)
                context.wrap_socket(connected, server_hostname=name.rstrip(".")).close()
        except ssl.SSLCertVerificationError as error:
            return error.verify_message.rstrip(".")
        except OSError:
            return None
        return None


def _lenient_context(authority: bytes | None) -> ssl.SSLContext:
    """A context that accepts the certificates that gRPC does, some of which Python's would not."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    context.set_ciphers("DEFAULT:@SECLEVEL=0")
    context.set_alpn_protocols(["h2"])
    if authority is None:
        # gRPC trusts the roots that its variables name, or the system's, or those that it ships.
        context.load_default_certs()
        named = [Path(os.environ.get("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH", ""))]
        if folder := os.environ.get("GRPC_SYSTEM_SSL_ROOTS_DIR"):
            named += Path(folder).glob("*")
        for path in named:
            with contextlib.suppress(OSError):
                context.load_verify_locations(path)
        authority = pkgutil.get_data("grpc", "_cython/_credentials/roots.pem") or b""
    context.load_verify_locations(cadata=authority.decode("ascii", "ignore"))
    return context


def _token(given: str | None) -> str | None:
    if given is not None:
        return credentials.checked_token(given, "token=")
    if path := os.environ.get("BATCHWIRE_TOKEN_FILE"):
        content = credentials.read(Path(path), "BATCHWIRE_TOKEN_FILE").decode(errors="replace")
        return credentials.checked_token(content, "BATCHWIRE_TOKEN_FILE")
    found = os.environ.get("BATCHWIRE_TOKEN")
    return credentials.checked_token(found, "BATCHWIRE_TOKEN") if found else None


def _tls_files(tls: Tls) -> tuple[bytes | None, ...] | None:
    """Reads the authority, the key and the certificate that `tls` names. None means no TLS."""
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
