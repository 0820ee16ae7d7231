"""A real nginx in front of some servers, on loopback."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess

from support.processes import eventually
from support.servers import free_port

NGINX = shutil.which("nginx", path=os.environ.get("PATH", "") + ":/usr/sbin")

CONFIG = """
daemon off;
pid nginx.pid;
error_log error.log notice;
worker_shutdown_timeout 100ms;
events {{}}
http {{
    access_log off;
    client_body_temp_path body;
    proxy_temp_path proxy;
    fastcgi_temp_path fastcgi;
    uwsgi_temp_path uwsgi;
    scgi_temp_path scgi;
    upstream batchwire {{ {servers} }}
    server {{
        listen {address} http2;
        {settings}
        location / {{ grpc_pass grpc://batchwire; }}
    }}
}}
"""


class Nginx:
    """An nginx whose `grpc_pass` has its defaults, but for `settings`."""

    def __init__(self, folder, upstreams, settings):
        self.folder = folder
        self.port = free_port()
        self.address = f"127.0.0.1:{self.port}"
        servers = " ".join(f"server {upstream};" for upstream in upstreams)
        config = CONFIG.format(servers=servers, address=self.address, settings=settings)
        (folder / "nginx.conf").write_text(config)

    @property
    def log(self):
        return (self.folder / "error.log").read_text()

    def start(self):
        command = [NGINX, "-p", self.folder, "-c", "nginx.conf", "-e", "error.log"]
        self.process = subprocess.Popen(command, start_new_session=True)
        eventually(self._listens)

    def reload(self):
        """Returns once the old worker has gone, and its connections with it."""
        self.process.send_signal(signal.SIGHUP)
        eventually(lambda: "exited with code" in self.log)

    def kill(self):
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
            eventually(lambda: not self._listens())

    def _listens(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


@contextlib.contextmanager
def nginx(folder, *upstreams, settings=""):
    proxy = Nginx(folder, upstreams, settings)
    try:
        proxy.start()
        yield proxy
    finally:
        proxy.kill()
