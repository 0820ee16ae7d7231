"""`batchwire` commands in processes that are forked with the service already imported.

Importing is most of what a server costs to start, and the tests start hundreds.
"""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys

_CONTEXT = multiprocessing.get_context("forkserver")
_PRELOADED = [f"batchwire_service.{name}" for name in ("cli", "app.console", "app.server")]


def _read_at_import():
    prefixes = "ARROW_", "GRPC_", "LANG", "LC_", "MALLOC_", "PYTHON"
    return {name: value for name, value in os.environ.items() if name.startswith(prefixes)}


_USUAL = _read_at_import()


def is_possible():
    """A forked process would not heed a change in the variables that are read at import."""
    return _read_at_import() == _USUAL


class Forked:
    """The part of `subprocess.Popen` that the tests use."""

    def __init__(self, arguments, cwd, log_path, env):
        _CONTEXT.set_forkserver_preload(_PRELOADED)
        self._process = _CONTEXT.Process(target=_main, args=(arguments, cwd, log_path, env))
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    returncode = property(poll)

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired("batchwire", timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _main(arguments, cwd, log_path, env):
    from batchwire_service.cli import main

    os.chdir(cwd)
    with log_path.open("a") as log:
        os.dup2(log.fileno(), sys.stderr.fileno())
    os.environ.clear()
    os.environ.update(env)
    sys.path[:0] = str(cwd), env["PYTHONPATH"]
    sys.argv[1:] = arguments
    main()
