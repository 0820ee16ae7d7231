"""uvicorn, with the guard that stands before every route but the probes."""

import asyncio
import base64
import binascii
import ssl
from typing import Any

import uvicorn
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from batchwire_service.api.access import Access

_OPEN = ("/health", "/ready")
_CERTIFIED = "batchwire.certified"


def make_http_server(app: ASGIApp, access: Access) -> uvicorn.Server:
    config = uvicorn.Config(
        _Guard(app, access),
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
    """Tells each request whether its connection showed a valid client certificate."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        app: Any = self.app
        certified = bool(transport.get_extra_info("peercert"))
        self.app = lambda scope, receive, send: app({**scope, _CERTIFIED: certified}, receive, send)


class _Guard:
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app = app
        self._access = access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self._app
        if scope["type"] != "lifespan" and scope["path"] not in _OPEN:
            if self._access.client_ca and not scope.get(_CERTIFIED):
                answer = JSONResponse({"detail": "This route needs a client certificate."}, 403)
            elif not self._access.accepts(
                _token(dict(scope["headers"]).get(b"authorization", b""))
            ):
                answer = JSONResponse({"detail": "Send `Authorization: Bearer TOKEN`."}, 401)
                # A browser then asks for the token, as the password of any user name.
                answer.headers.append("WWW-Authenticate", 'Basic realm="batchwire"')
                answer.headers.append("WWW-Authenticate", "Bearer")
        await answer(scope, receive, send)


def _token(header: bytes) -> bytes:
    scheme, _, value = header.partition(b" ")
    if scheme.lower() == b"bearer":
        return value.strip()
    try:
        return base64.b64decode(value).partition(b":")[2] if scheme.lower() == b"basic" else b""
    except binascii.Error:
        return b""
