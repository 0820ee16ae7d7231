"""A real S3 server on loopback: MinIO, from conda-forge. The benchmarks use it too."""

import contextlib
import hashlib
import hmac
import http.client
import json
import os
import secrets
import shutil
import socket
import subprocess
import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import filelock
import platformdirs
import pyarrow.fs

REGION = "us-east-1"
# Buckets are also served as BUCKET.DOMAIN. Curl takes such names for loopback, and asks no DNS.
DOMAIN = "store.localhost"

_PACKAGE = "minio-server"
_START_SECONDS = 60


class UnavailableError(Exception):
    """MinIO cannot be had on this machine."""


@dataclass(frozen=True)
class ObjectStore:
    host: str
    access_key: str
    secret_key: str
    pid: int
    bucket: str = "data"

    @property
    def endpoint(self):
        return f"http://{self.host}"

    @property
    def env(self):
        """What a batchwire server needs. None of it lets a request leave this machine."""
        return {
            "AWS_ACCESS_KEY_ID": self.access_key,
            "AWS_SECRET_ACCESS_KEY": self.secret_key,
            "AWS_SESSION_TOKEN": "",
            "AWS_REGION": REGION,
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ENDPOINT_URL_S3": "",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_PROFILE": "",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_WEB_IDENTITY_TOKEN_FILE": "",
            "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI": "",
            "AWS_CONTAINER_CREDENTIALS_FULL_URI": "",
        }

    @cached_property
    def filesystem(self):
        return self.connect(self.endpoint)

    def connect(self, endpoint):
        """A pyarrow filesystem at another endpoint, such as a proxy's."""
        os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
        return pyarrow.fs.S3FileSystem(
            access_key=self.access_key,
            secret_key=self.secret_key,
            region=REGION,
            endpoint_override=endpoint,
            allow_bucket_creation=True,
            allow_delayed_open=True,
        )

    def url(self, key=""):
        return f"s3://{self.bucket}/{key}"

    def put(self, key, content):
        with self.filesystem.open_output_stream(f"{self.bucket}/{key}", compression=None) as out:
            out.write(content)
        return self.url(key)

    def upload(self, path, key):
        """Copies a file or a folder, and gives its URL."""
        path = Path(path)
        if path.is_file():
            return self.put(key, path.read_bytes())
        for file in filter(Path.is_file, path.rglob("*")):
            self.put(f"{key}/{file.relative_to(path).as_posix()}", file.read_bytes())
        return self.url(key)

    def publish(self, bucket):
        """Makes a bucket that anyone may list and read."""
        self.filesystem.create_dir(bucket)
        statement = {
            "Effect": "Allow",
            "Principal": "*",
            "Action": ["s3:GetObject", "s3:ListBucket"],
            "Resource": [f"arn:aws:s3:::{bucket}", f"arn:aws:s3:::{bucket}/*"],
        }
        policy = json.dumps({"Version": "2012-10-17", "Statement": [statement]})
        self._signed_put(f"/{bucket}", "policy=", policy.encode())

    def _signed_put(self, path, query, body):
        """Pyarrow has no call for policies, so this signs a request with Signature Version 4."""
        now = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        digest, scope = hashlib.sha256(body).hexdigest(), f"{now[:8]}/{REGION}/s3/aws4_request"
        headers = {"host": self.host, "x-amz-content-sha256": digest, "x-amz-date": now}
        lines, names = [f"{name}:{value}" for name, value in headers.items()], ";".join(headers)
        request = "\n".join(["PUT", path, query, *lines, "", names, digest]).encode()
        text = "\n".join(["AWS4-HMAC-SHA256", now, scope, hashlib.sha256(request).hexdigest()])
        key = f"AWS4{self.secret_key}".encode()
        for part in [*scope.split("/"), text]:
            key = hmac.digest(key, part.encode(), "sha256")
        headers["authorization"] = (
            f"AWS4-HMAC-SHA256 Credential={self.access_key}/{scope}, "
            f"SignedHeaders={names}, Signature={key.hex()}"
        )
        with contextlib.closing(http.client.HTTPConnection(self.host)) as connection:
            connection.request("PUT", f"{path}?{query}", body, headers)
            if (answer := connection.getresponse()).status >= 300:
                raise RuntimeError(answer.read().decode())


def installed():
    """The path of the program, which is installed in the user's cache on first use."""
    if found := shutil.which("minio"):
        return Path(found)
    root = platformdirs.user_cache_path("batchwire-tests")
    root.mkdir(parents=True, exist_ok=True)
    prefix, whole = root / _PACKAGE, root / f"{_PACKAGE}.installed"
    program = prefix / "bin" / "minio"
    with filelock.FileLock(root / f"{_PACKAGE}.lock"):
        if not (whole.exists() and program.exists()):
            if not shutil.which("micromamba"):
                raise UnavailableError("neither minio nor micromamba, to install it, is on PATH")
            shutil.rmtree(prefix, ignore_errors=True)
            channel = ["--override-channels", "-c", "conda-forge"]
            command = ["micromamba", "create", "-y", "-p", prefix, *channel, _PACKAGE]
            done = subprocess.run(command, capture_output=True, text=True)
            if done.returncode:
                raise UnavailableError(f"{_PACKAGE} could not be installed: {done.stderr[-300:]}")
            whole.touch()
    return program


@contextlib.contextmanager
def running(folder):
    """A store with one bucket. Its objects are kept in `folder`, also for a later run."""
    program, folder = installed(), Path(folder).absolute()
    (folder / "objects").mkdir(parents=True, exist_ok=True)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        host = f"127.0.0.1:{listener.getsockname()[1]}"
    access_key, secret_key = f"key{secrets.token_hex(8)}", secrets.token_hex(20)
    variables = {
        "HOME": str(folder),
        "PATH": os.environ.get("PATH", ""),
        "MINIO_ROOT_USER": access_key,
        "MINIO_ROOT_PASSWORD": secret_key,
        "MINIO_DOMAIN": DOMAIN,
        "MINIO_UPDATE": "off",
        "MINIO_CALLHOME_ENABLE": "off",
        "MINIO_BROWSER": "off",
        "MINIO_SCANNER_SPEED": "slowest",
        # It then takes little memory at start, and accepts a folder on the root disk.
        "MINIO_CI_CD": "on",
    }
    with (folder / "log").open("w") as log:
        command = [program, "server", "--quiet", "--address", host, folder / "objects"]
        process = subprocess.Popen(command, stdout=log, stderr=log, env=variables)
    try:
        deadline = time.monotonic() + _START_SECONDS
        while not _is_ready(host):
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"MinIO did not start: {(folder / 'log').read_text()}")
            time.sleep(0.05)
        store = ObjectStore(host, access_key, secret_key, process.pid)
        store.filesystem.create_dir(store.bucket)
        yield store
    finally:
        process.kill()
        process.wait()


def _is_ready(host):
    with contextlib.closing(http.client.HTTPConnection(host, timeout=5)) as connection:
        try:
            connection.request("GET", "/minio/health/cluster")
            return connection.getresponse().status == 200
        except OSError:
            return False
