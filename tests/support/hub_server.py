"""A stand-in for the Hugging Face Hub on loopback, with a second port for its content network."""

import contextlib
import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from posixpath import dirname
from urllib.parse import parse_qs, quote, unquote, urlsplit

import pyarrow as pa
import pyarrow.parquet as pq
import yaml
from huggingface_hub import close_session, constants

TOKEN = "hf_hunter2"

_API = re.compile(r"/api/datasets/([^/]+/[^/]+)(?:/(revision|tree|paths-info)/([^/]+)/?(.*))?")
_FILE = re.compile(r"/datasets/([^/]+/[^/]+)/(resolve|content)/([^/]+)/(.+)")
_PAGE = 5


@dataclass
class Repository:
    """`access` is "public", "private" or "gated"."""

    access: str = "public"
    commits: dict = field(default_factory=dict)
    refs: dict = field(default_factory=dict)


@dataclass(frozen=True)
class Request:
    """`route` is "revision", "tree", "paths-info", "resolve" or, on the second port, "content"."""

    route: str
    target: str
    range: str | None
    authorization: str | None


class HubServer:
    """A context manager. It has the routes that `huggingface_hub` reads a dataset by.

    Attributes:
        fault: Called with each `Request`. It returns None, "cut" (no answer), "cut body",
            "whole" (the range is ignored), or a status with its headers.
        requests: All that came, with those that got a fault.
        body_bytes: How much of files has been sent.
    """

    def __init__(self):
        self.repositories = {}
        self.fault = lambda request: None
        self.requests = []
        self.body_bytes = 0
        self.lock = threading.Lock()
        self._servers = [_Server(self), _Server(self)]
        self.endpoint, self.content = (f"http://127.0.0.1:{s.server_port}" for s in self._servers)

    def __enter__(self):
        for server in self._servers:
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        for server in self._servers:
            server.shutdown()
            server.server_close()

    def env(self, home):
        """None of it lets a request leave this machine, or a real token be found."""
        return {
            "HF_ENDPOINT": self.endpoint,
            "HF_HOME": str(home),
            "HF_TOKEN": "",
            "HUGGING_FACE_HUB_TOKEN": "",
            "HF_TOKEN_PATH": str(home / "token"),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_XET": "1",
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
            "NO_PROXY": "127.0.0.1",
        }

    def push(self, name, files, ref="main", access="public"):
        """Makes a commit of a folder, or of the contents by path, and gives its hash."""
        if isinstance(files, Path):
            paths = filter(Path.is_file, files.rglob("*"))
            files = {path.relative_to(files).as_posix(): path.read_bytes() for path in paths}
        files = {".gitattributes": "", **files}
        files = {p: c.encode() if isinstance(c, str) else c for p, c in sorted(files.items())}
        commit = _hash(repr([(path, _hash(content)) for path, content in files.items()]).encode())
        repository = self.repositories.setdefault(f"owner/{name}", Repository(access))
        repository.commits[commit] = files
        repository.refs[ref] = commit
        return commit


class _Server(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, hub):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.hub = hub


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        with contextlib.suppress(ConnectionError):
            super().handle()

    def do_GET(self):
        hub, url = self.server.hub, urlsplit(self.path)
        form = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        if not (match := _API.fullmatch(url.path) or _FILE.fullmatch(url.path)):
            return self._send(404)
        name, route, revision, path = (unquote(group or "") for group in match.groups())
        route, token = route or "revision", self.headers["Authorization"]
        request = Request(route, unquote(self.path), self.headers["Range"], token)
        with hub.lock:
            hub.requests.append(request)
            self.fault = hub.fault(request)
        if self.fault == "cut":
            self.close_connection = True
            return None
        if isinstance(self.fault, tuple):
            return self._send(*self.fault)
        repository = hub.repositories.get(name)
        if token not in (None, f"Bearer {TOKEN}"):
            message = "Invalid credentials in Authorization header"
            return self._send(401, {"X-Error-Message": message})
        if not repository or (repository.access == "private" and route != "content" and not token):
            return self._send(404, {"X-Error-Code": "RepoNotFound"}) if token else self._send(401)
        if repository.access == "gated" and route == "resolve" and not token:
            return self._send(401, {"X-Error-Code": "GatedRepo"})
        commit = repository.refs.get(revision or "main", revision)
        if commit not in repository.commits:
            return self._send(404, {"X-Error-Code": "RevisionNotFound"})
        files = repository.commits[commit]
        if route == "revision":
            return self._json({"id": name, "sha": commit})
        if route == "paths-info":
            return self._json([e for e in _entries(files) if e["path"] in parse_qs(form)["paths"]])
        if route == "tree":
            return self._tree(files, path, url)
        return self._file(files, path, route, name, commit)

    do_HEAD = do_POST = do_GET

    def _tree(self, files, path, url):
        query = {key: value for key, [value] in parse_qs(url.query).items()}
        recursive, start = query.get("recursive", "").lower() == "true", int(query.get("cursor", 0))
        entries = [e for e in _entries(files) if not path or e["path"].startswith(f"{path}/")]
        if not entries:
            return self._send(404, {"X-Error-Code": "EntryNotFound"})
        entries = [entry for entry in entries if recursive or dirname(entry["path"]) == path]
        later = f"{self.server.hub.endpoint}{url.path}?recursive={recursive}&cursor={start + _PAGE}"
        headers = {"Link": f'<{later}>; rel="next"'} if entries[start + _PAGE :] else {}
        return self._json(entries[start : start + _PAGE], headers)

    def _file(self, files, path, route, name, commit):
        if path not in files:
            return self._send(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        content, hub = files[path], self.server.hub
        headers = {"X-Repo-Commit": commit, "ETag": f'"{_hash(f"{commit}{path}".encode())}"'}
        # Files in Git itself come from the Hub, and large ones from a signed address elsewhere.
        if route == "resolve" and not path.endswith((".md", ".csv", ".yaml")):
            there = f"{hub.content}/datasets/{name}/content/{commit}/{quote(path)}?Signature=signed"
            return self._send(302, headers | {"Location": there, "X-Linked-Size": len(content)})
        span = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if ranged := span and self.fault != "whole":
            start, stop = int(span[1]), min(int(span[2] or len(content)) + 1, len(content))
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(content)}"
            content = content[start:stop]
        with hub.lock:
            hub.body_bytes += len(content)
        return self._send(206 if ranged else 200, headers, content)

    def _json(self, value, headers=None):
        self._send(200, headers, json.dumps(value).encode())

    def _send(self, status, headers=None, body=b""):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if getattr(self, "fault", None) == "cut body":
            body, self.close_connection = body[: len(body) // 2], True
        if self.command != "HEAD":
            self.wfile.write(body)


def _entries(files):
    folders = {path[:at] for path in files for at, letter in enumerate(path) if letter == "/"}
    sizes = [("directory", path, 0) for path in sorted(folders)]
    sizes += [("file", path, len(content)) for path, content in files.items()]
    return [{"type": t, "path": p, "size": n, "oid": _hash(p.encode())} for t, p, n in sizes]


def _hash(content):
    return hashlib.sha1(content).hexdigest()


@contextlib.contextmanager
def running(monkeypatch, tmp_path):
    """A stand-in at which this process, and those that it starts, are pointed."""
    with HubServer() as server:
        for name, value in server.env(tmp_path / "hf").items():
            monkeypatch.setenv(name, value)
        # The library reads these variables once, when it is imported.
        template = server.endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", server.endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "hf/token"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield server
        close_session()


def parquet(**columns):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table(columns), sink)
    return sink.getvalue().to_pybytes()


def card(*configs):
    return f"---\n{yaml.safe_dump({'configs': list(configs)})}---\n# A dataset\n"
