"""The uvicorn server, and the check of the token and the client certificate before each route."""

import asyncio
import base64
import binascii
import ssl
from typing import Any, NamedTuple

import uvicorn
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from batchwire_service.api.access import Access
from batchwire_service.api.http.listener import Listener

_OPEN = ("/health", "/ready")
_NO_TOKEN = (
    "Send `Authorization: Bearer TOKEN`. In a browser, reload and type the token as the password; "
    "the user name is ignored."
)
_CONNECTION = "batchwire.connection"


class _HttpConnection(NamedTuple):
    socket: Any
    has_certificate: bool


def make_http_server(app: ASGIApp, access: Access, listener: Listener) -> uvicorn.Server:
    config = uvicorn.Config(
        _AccessCheck(app, access, listener),
        # uvloop would not call the listener's `accept`.
        loop="asyncio",
        http=_Protocol,
        ws="none",
        log_config=None,
        log_level="warning",
        timeout_graceful_shutdown=1,
        ssl_certfile=access.cert,
        ssl_keyfile=access.key,
        ssl_ca_certs=access.client_ca and str(access.client_ca),
        # Optional, because a kubelet's probe has no certificate. The guard asks for it.
        ssl_cert_reqs=ssl.CERT_OPTIONAL if access.client_ca else ssl.CERT_NONE,
    )
    return uvicorn.Server(config)


class _Protocol(H11Protocol):
    """Tells each request which connection it came on."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        app: Any = self.app
        certified = bool(transport.get_extra_info("peercert"))
        known = {_CONNECTION: _HttpConnection(transport.get_extra_info("socket"), certified)}
        self.app = lambda scope, receive, send: app({**scope, **known}, receive, send)


class _AccessCheck:
    """Refuses a request that lacks the token or a client certificate, unless it is a probe."""

    def __init__(self, app: ASGIApp, access: Access, listener: Listener) -> None:
        self._app = app
        self._access = access
        self._listener = listener

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self._app
        if scope["type"] != "lifespan" and scope["path"] not in _OPEN:
            connection: _HttpConnection = scope[_CONNECTION]
            token = _token(dict(scope["headers"]).get(b"authorization", b""))
            if self._access.client_ca and not connection.has_certificate:
                answer = JSONResponse({"detail": "This route needs a client certificate."}, 403)
            elif not self._access.accepts(token):
                answer = JSONResponse({"detail": _NO_TOKEN}, 401)
                # A browser then asks for the token, as the password of any user name.
                answer.headers.append("WWW-Authenticate", 'Basic realm="batchwire"')
                answer.headers.append("WWW-Authenticate", "Bearer")
            else:
                self._listener.keep(connection.socket.fileno())
        await answer(scope, receive, send)


def _token(header: bytes) -> bytes:
    """The token in an Authorization header: a bearer token, or a browser's password."""
    scheme, _, value = header.partition(b" ")
    if scheme.lower() == b"bearer":
        return value.strip()
    try:
        return base64.b64decode(value).partition(b":")[2] if scheme.lower() == b"basic" else b""
    except binascii.Error:
        return b""
