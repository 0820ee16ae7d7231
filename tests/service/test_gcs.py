"""`gs://` paths, with the store and the metadata server that gives tokens both on loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest

from batchwire_service.core.errors import DataError
from batchwire_service.storage import sources
from batchwire_service.storage.base import Location
from support.servers import free_port

OBJECT = {"bucket": "bucket", "name": "a.txt", "size": "4", "updated": "2020-01-01T00:00:00Z"}
ANSWERS = {
    "/storage/v1/b/bucket/o/a.txt": OBJECT,
    "/computeMetadata/v1/instance/service-accounts/default/": {"email": "default", "scopes": []},
    "/computeMetadata/v1/instance/service-accounts/default/token": {
        "access_token": "granted",
        "expires_in": 3600,
        "token_type": "Bearer",
    },
}


class Google(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        self.server.tokens.append(self.headers["Authorization"])
        answer = ANSWERS.get(urlsplit(self.path).path)
        self.send_response(200 if answer else 404)
        self.end_headers()
        self.wfile.write(json.dumps(answer or {}).encode())


@pytest.fixture
def google(monkeypatch, tmp_path):
    """No credentials are to be found, and nothing answers as the metadata server."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Google) as server:
        server.tokens, server.host = [], f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        closed = f"127.0.0.1:{free_port()}"
        monkeypatch.setenv("CLOUD_STORAGE_EMULATOR_ENDPOINT", f"http://{server.host}")
        monkeypatch.setenv("GCE_METADATA_ROOT", closed)
        monkeypatch.setenv("GOOGLE_GCLOUD_ADC_PATH_OVERRIDE", str(tmp_path / "none.json"))
        monkeypatch.delenv("GOOGLE_APPLICATION_CREDENTIALS", raising=False)
        # Should a later client ignore those, its requests still stay on this machine.
        for name in ("http_proxy", "https_proxy"):
            monkeypatch.setenv(name, f"http://{closed}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server
        server.shutdown()


def sizes(url):
    return [file.size for file in sources.find(Location(url), threading.Event()).files]


def test_no_credentials_is_an_error_whose_remedy_works(google, monkeypatch):
    monkeypatch.setattr("batchwire_service.storage.gcs._PROBE_SECONDS", 0.1)
    with pytest.raises(DataError, match="GOOGLE_APPLICATION_CREDENTIALS") as caught:
        sizes("gs://bucket/a.txt")
    assert google.tokens == []
    assert str(caught.value).endswith("write gs://anonymous@bucket/a.txt.")
    assert sizes("gs://anonymous@bucket/a.txt") == [4]


def test_a_key_file_that_is_missing_is_named(google, monkeypatch, tmp_path):
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "key.json"))
    with pytest.raises(DataError, match=r"no Google credentials that work .*key\.json"):
        sizes("gs://bucket/a.txt")


def test_a_machine_with_a_service_account_is_let_in(google, monkeypatch):
    monkeypatch.setenv("GCE_METADATA_ROOT", google.host)
    assert sizes("gs://bucket/a.txt") == [4]
    assert google.tokens[-1] == "Bearer granted"
