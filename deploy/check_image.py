"""Build the Dockerfile with buildah, and use the image as a deployment would.

It needs root, buildah, debootstrap and openssl, but no container engine or image registry.
"""

import argparse
import ast
import contextlib
import json
import os
import platform
import re
import secrets
import shutil
import ssl
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq

ROOT = Path(__file__).resolve().parent.parent
ROWS = 10_000
PIP_OPTIONS = ("index-url", "extra-index-url", "trusted-host", "proxy", "default-timeout")

CONTENTS = """
import importlib.util, os, tempfile
import av, huggingface_hub.constants, PIL.Image, simplejpeg, soundfile, soxr, tokenizers

assert os.getuid() != 0, "the image runs as root"
assert not importlib.util.find_spec("torch"), "torch is installed"
for path in tempfile.gettempdir(), huggingface_hub.constants.HF_HUB_CACHE, os.path.expanduser("~"):
    assert f"{path}/".startswith("/cache/"), f"{path} is outside the cache volume"
"""
EPOCH = f"""
import sys, batchwire

dataset = batchwire.Dataset(sys.argv[1])
loader = batchwire.Loader(dataset, 256, shuffle=True, collate_fn=batchwire.Arrays())
ids = [value for batch in loader for value in batch["id"].tolist()]
assert sorted(ids) == list(range({ROWS})) != ids, "the epoch is not a shuffle of all rows"
"""


def require(condition, problem):
    if not condition:
        sys.exit(f"The image check failed: {problem}")


def output(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    require(done.returncode == 0, f"{command[0]} said:\n{done.stdout}{done.stderr}")
    return done.stdout.strip()


class Buildah:
    """buildah, with all that it stores inside one folder."""

    def __init__(self, folder):
        (folder / "tmp").mkdir()
        self.command = [
            *("env", "BUILDAH_ISOLATION=chroot", f"TMPDIR={folder}/tmp"),
            *("buildah", f"--root={folder}/storage", f"--runroot={folder}/run"),
            # A flag, because with --root buildah ignores STORAGE_DRIVER.
            "--storage-driver=vfs",
        ]

    def __call__(self, *arguments):
        return output(*self.command, *arguments)


def host_mirror(suite):
    targets = output("apt-get", "indextargets", "--format", "$(CODENAME) $(REPO_URI)")
    mirrors = re.findall(rf"^{re.escape(suite)} (\S+)$", targets, re.MULTILINE)
    require(mirrors, f"apt knows no mirror of {suite}. Run apt-get update, or give --mirror.")
    return mirrors[0]


def make_base(buildah, suite, mirror):
    container = buildah("from", "scratch")
    root = Path(buildah("mount", container))
    packages = "--include=python3,python3-venv,ca-certificates"
    output("debootstrap", "--variant=minbase", packages, suite, root, mirror)
    for download in [*root.glob("var/cache/apt/archives/*.deb"), *root.glob("var/lib/apt/*/*_*")]:
        if download.is_file():
            download.unlink()
    return buildah("commit", "--quiet", "--rm", container, "base")


def pip_secrets(folder):
    """Build options that pass on the host's index and certificates, without its local paths."""
    listed = output(sys.executable, "-m", "pip", "config", "list").splitlines()
    found = dict(line.split("=", 1) for line in listed)
    settings = {
        key.removeprefix(section): ast.literal_eval(value)
        for section in ("global.", "install.", ":env:.")
        for key, value in found.items()
        if key.startswith(section)
    }
    lines = ["[global]"]
    for key in PIP_OPTIONS:
        values = [v for v in settings.get(key, "").split() if not v.startswith(("file:", "/"))]
        if values:
            lines.append(f"{key} = {' '.join(values)}")
    config = folder / "pip.conf"
    config.touch(0o600)
    config.write_text("\n".join(lines) + "\n")
    files = {
        "pip.conf": config,
        "certificates": settings.get("cert") or ssl.get_default_verify_paths().cafile,
    }
    return [f"--secret=id={name},src={path}" for name, path in files.items() if path]


class Container:
    """The image, with a read-only data folder and an empty cache volume."""

    def __init__(self, buildah, image, folder):
        self.config = json.loads(buildah("inspect", "--type=image", image))["Docker"]["config"]
        self.uid, gid = map(int, self.config["User"].split(":"))
        self.data, self.cache, self.log = folder / "data", folder / "cache", folder / "log"
        self.data.mkdir()
        self.cache.mkdir()
        os.chown(self.cache, self.uid, gid)
        self._buildah = buildah
        self._name = buildah("from", "--pull-never", image)
        self.root = Path(buildah("mount", self._name))

    def command(self, arguments, env):
        volumes = f"--volume={self.data}:/data:ro", f"--volume={self.cache}:/cache"
        variables = [f"--env={name}={value}" for name, value in env.items()]
        return [*self._buildah.command, "run", *volumes, *variables, self._name, "--", *arguments]

    def python(self, code, *arguments, **env):
        output(*self.command(["python", "-c", code, *arguments], env))

    def is_healthy(self, env):
        command = self.command(self.config["Healthcheck"]["Test"][1:], env)
        return subprocess.run(command, capture_output=True).returncode == 0

    def files(self):
        """Each file's change time. A writable folder's also gives away a file that was deleted."""
        stats = {path: path.lstat() for path in self.root.rglob("*")}
        # buildah makes and removes its mount points in folders that only root can write to.
        return {
            f"/{path.relative_to(self.root)}": stat.st_ctime_ns
            for path, stat in stats.items()
            if not path.is_dir() or stat.st_uid == self.uid or stat.st_mode & 0o002
        }

    @contextlib.contextmanager
    def serving(self, env):
        """Run the entry point until the block ends. Gives the gRPC address and the HTTP root."""
        arguments = [*self.config["Entrypoint"], "serve", "/data/rows.parquet"]
        with self.log.open("w") as log:
            runner = psutil.Popen(
                self.command(arguments, env), stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        try:
            deadline = time.monotonic() + 120
            while "Ready" not in (text := self.log.read_text()):
                require(runner.poll() is None and time.monotonic() < deadline, f"no start:\n{text}")
                time.sleep(0.1)
            servers = [p for p in runner.children(recursive=True) if p.name() == "batchwire"]
            require(servers and servers[0].uids().real == self.uid, "the server has another user")
            yield re.search(r"on (\S+) \(gRPC\) and (\S+)", text).groups()
            servers[0].terminate()
            require(runner.wait(10) == 0, f"no clean exit on SIGTERM:\n{self.log.read_text()}")
        finally:
            if runner.poll() is None:
                for process in [*runner.children(recursive=True), runner]:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.kill()
                runner.wait()


def get(url, token=None):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(urllib.request.Request(url, headers=headers), timeout=30) as response:
            return response.status, json.load(response)
    except urllib.error.HTTPError as error:
        return error.code, None


def check(container, step):
    step("Checking the image's contents")
    owner = (container.root / "cache").stat().st_uid
    require(owner == container.uid, "a new named volume would not belong to the image's user")
    for secret in "etc/pip.conf", "run/secrets/certificates":
        require(not (container.root / secret).exists(), f"/{secret} is in the image")
    # The first run leaves buildah's own mount points behind.
    output(*container.command(["true"], {}))
    before = container.files()
    container.python(CONTENTS)

    step("Serving with a token")
    pq.write_table(pa.table({"id": range(ROWS)}), container.data / "rows.parquet")
    token = secrets.token_hex()
    env = {
        "BATCHWIRE_HOST": "127.0.0.1",
        "BATCHWIRE_PORT": "0",
        "BATCHWIRE_HTTP_PORT": "0",
        "BATCHWIRE_TOKEN": token,
    }
    with container.serving(env) as (address, url):
        container.python(EPOCH, address, BATCHWIRE_TOKEN=token)
        require(get(f"{url}/memory")[0] == 401, "/memory answers without the token")
        status, memory = get(f"{url}/memory", token)
        require(status == 200 and memory["cache"]["used_bytes"], f"/memory said {status} {memory}")
        probe = {**env, "BATCHWIRE_HTTP_PORT": url.rpartition(":")[2]}
        require(container.is_healthy(probe), "the health check fails")
    require(not container.is_healthy(probe), "the health check passes with no server")
    step(f"Pulled {ROWS:,} rows; the server held {memory['process']['rss_bytes'] / 1e6:.0f} MB")

    step("Serving with mutual TLS")
    cert, key = container.data / "cert.pem", container.data / "key.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=batchwire"
    output(*request.split(), "-out", cert, "-keyout", key)
    os.chown(key, container.uid, -1)
    env |= {
        "BATCHWIRE_TLS_CERT": "/data/cert.pem",
        "BATCHWIRE_TLS_KEY": "/data/key.pem",
        "BATCHWIRE_TLS_CLIENT_CA": "/data/cert.pem",
    }
    with container.serving(env) as (_, url):
        probe = {**env, "BATCHWIRE_HTTP_PORT": url.rpartition(":")[2]}
        require(container.is_healthy(probe), "the health check fails with TLS")

    step("Looking for writes outside the cache volume")
    written = sorted({path for path, _ in before.items() ^ container.files().items()})
    require(not written, f"these changed: {written}")
    require(any(container.cache.glob("datasets/*")), "the cache volume is empty")


def megabytes(folder):
    return int(output("du", "--summarize", "--bytes", folder).split()[0]) / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", help="the base's Debian release (default: the host's)")
    parser.add_argument("--mirror", help="a Debian mirror's URL (default: the host's, from apt)")
    options = parser.parse_args()
    missing = [name for name in ("buildah", "debootstrap", "openssl") if not shutil.which(name)]
    require(not missing, f"run apt-get install {' '.join(missing)}")
    require(os.geteuid() == 0, "debootstrap needs root.")
    suite = options.suite or platform.freedesktop_os_release().get("VERSION_CODENAME", "stable")
    started = time.monotonic()

    def step(message):
        print(f"{time.monotonic() - started:4.0f} s  {message}", flush=True)

    # The image's user must be able to read the data.
    os.umask(0o022)
    with tempfile.TemporaryDirectory(prefix="batchwire-image-") as name:
        folder = Path(name)
        buildah = Buildah(folder)
        step(f"Making a {suite} base")
        base = make_base(buildah, suite, options.mirror or host_mirror(suite))
        step("Building the Dockerfile")
        # The OCI format has no place for a health check.
        flags = "--pull-never", "--format=docker", f"--build-arg=BASE={base}", "--tag=batchwire"
        buildah("build", *flags, *pip_secrets(folder), ROOT)
        container = Container(buildah, "localhost/batchwire", folder)
        check(container, step)
        total, own = megabytes(container.root), megabytes(container.root / "opt/batchwire")
    step(f"Passed. The image unpacks to {total:.0f} MB, with {own:.0f} MB in /opt/batchwire.")


if __name__ == "__main__":
    main()
