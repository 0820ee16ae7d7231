"""Who may connect: the token, TLS, and the refusal to listen in the open by accident."""

import hmac
import ipaddress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import grpc

from batchwire_proto import credentials
from batchwire_proto.errors import OptionError
from batchwire_service.config.server import Settings


@dataclass(frozen=True)
class Access:
    """The token and the certificates that guard both ports."""

    token: str | None = field(repr=False)
    cert: Path | None
    key: Path | None
    client_ca: Path | None

    @classmethod
    def of(cls, settings: Settings) -> Self:
        token = settings.token and settings.token.get_secret_value()
        if settings.token_file:
            token = credentials.read(settings.token_file, "--token-file").decode(errors="replace")
        if token is not None:
            token = credentials.checked_token(
                token, "--token-file" if settings.token_file else "BATCHWIRE_TOKEN"
            )
        access = cls(token, settings.tls_cert, settings.tls_key, settings.tls_client_ca)
        access._check_tls()
        return access

    def refuse_open(self, address: str, settings: Settings) -> None:
        """Refuses to listen unguarded beyond loopback. `address` is the IP address of `--host`."""
        guarded = self.token or self.client_ca or settings.no_auth
        if not guarded and not ipaddress.ip_address(address).is_loopback:
            raise OptionError(
                f"Anyone who can reach {settings.host} could read this data. Set BATCHWIRE_TOKEN "
                "or --token-file, use mutual TLS with --tls-client-ca, or allow it with --no-auth."
            )

    def accepts(self, token: bytes) -> bool:
        return self.token is None or hmac.compare_digest(token, self.token.encode())

    def grpc_credentials(self) -> grpc.ServerCredentials | None:
        if not self.cert or not self.key:
            return None
        roots = self.client_ca.read_bytes() if self.client_ca else None
        pair = self.key.read_bytes(), self.cert.read_bytes()
        return grpc.ssl_server_credentials([pair], roots, require_client_auth=roots is not None)

    def _check_tls(self) -> None:
        """Checks the TLS files early. gRPC would only log a fault, and fail each handshake."""
        if not (self.cert or self.key or self.client_ca):
            return
        if not self.cert or not self.key:
            raise OptionError("TLS needs both --tls-cert and --tls-key.")
        credentials.check_pair(self.cert, self.key, "--tls-cert and --tls-key")
        if self.client_ca:
            credentials.check_authority(self.client_ca, "--tls-client-ca")
