"""The image's health check: exits with 0 if the server in this container answers `/health`.

It uses only the standard library, so that each run is cheap.
"""

import http.client
import os
import ssl
import sys

TIMEOUT_SECONDS = 5
# The server takes a wildcard for both families, and a container may have no IPv6 loopback.
WILDCARDS = ("", "0.0.0.0", "::")


def connect() -> http.client.HTTPConnection:
    host = os.environ.get("BATCHWIRE_HOST", "")
    host = "127.0.0.1" if host in WILDCARDS else host
    port = int(os.environ.get("BATCHWIRE_HTTP_PORT") or 8000)
    if not os.environ.get("BATCHWIRE_TLS_CERT"):
        return http.client.HTTPConnection(host, port, timeout=TIMEOUT_SECONDS)
    # The certificate names the service rather than loopback, and the request holds no secret.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    return http.client.HTTPSConnection(host, port, timeout=TIMEOUT_SECONDS, context=context)


def main() -> None:
    try:
        connection = connect()
        connection.request("GET", "/health")
        status = connection.getresponse().status
    except (OSError, ValueError, http.client.HTTPException) as error:
        sys.exit(f"/health did not answer: {error}")
    if status != 200:
        sys.exit(f"/health answered {status}.")


if __name__ == "__main__":
    main()
