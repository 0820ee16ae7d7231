"""Python processes that are forked with their modules already imported.

Importing is most of what a server or a trainer costs to start, and the tests start hundreds. Run as
a script, this file is the process that they are forked from: `forking.py DESCRIPTOR MODULE...`.
"""

import atexit
import gc
import importlib
import os
import runpy
import select
import signal
import subprocess
import sys
import tempfile
import threading
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

# A forked process would not heed a change in the variables that begin so.
_READ_AT_IMPORT = "ARROW_", "GRPC_", "LANG", "LC_", "MALLOC_", "OMP_", "OPENBLAS_", "PYTHON", "TMP"
_USUAL = dict(os.environ)


def _read_at_import(variables):
    return {name: value for name, value in variables.items() if name.startswith(_READ_AT_IMPORT)}


class ForkServer:
    """Stands in for the `python` command, and imports `modules` only once, at its first use.

    Its processes all get the variables of `env`, and share one seed for Python's hashes.
    """

    def __init__(self, *modules, env=None, python=sys.executable):
        self._modules, self._env, self._python = modules, env or {}, python
        self._lock = threading.Lock()
        self._process = self._connection = None

    def start(self, *words, env=None, cwd=None, stdout=None, stderr=None):
        """`words` begin with `-m MODULE`, `-c CODE` or a script. Output is appended to paths.

        It takes a new interpreter if a variable that is read at import has changed.
        """
        words, variables = list(map(str, words)), {**os.environ, **self._env, **(env or {})}
        stdout, stderr = Path(stdout or os.devnull), Path(stderr or os.devnull)
        if _read_at_import(variables) == _read_at_import(_USUAL | self._env):
            order = words, variables, Path(cwd or ".").absolute(), stdout, stderr
            return Forked(self._ask(order), words, self._ask)
        with stdout.open("a") as out, stderr.open("a") as err:
            command = [self._python, *words]
            return subprocess.Popen(command, env=variables, cwd=cwd, stdout=out, stderr=err)

    def run(self, *words, timeout=150, **options):
        """As `processes.run`."""
        with tempfile.TemporaryDirectory() as folder:
            stdout, stderr = Path(folder, "stdout"), Path(folder, "stderr")
            process = self.start(*words, stdout=stdout, stderr=stderr, **options)
            try:
                code = process.wait(timeout)
            finally:
                process.kill()
                process.wait()
            return subprocess.CompletedProcess(words, code, stdout.read_text(), stderr.read_text())

    def succeed(self, *words, **options):
        done = self.run(*words, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def close(self):
        """Frees the modules' memory. Every forked process must have been waited for."""
        with self._lock:
            self._stop()

    def _stop(self):
        if self._process:
            self._connection.close()
            self._process.kill()
            self._process.wait()
            self._process = None

    def _ask(self, request):
        with self._lock:
            if not self._process:
                self._launch()
            try:
                self._connection.send(request)
                return self._connection.recv()
            except BaseException:
                # After a test's timeout, this answer would be taken for the next one's.
                self._stop()
                raise

    def _launch(self):
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [self._python, "-P", __file__, str(theirs.fileno()), *self._modules],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=_USUAL | self._env,
            )
        atexit.register(self.close)


class Forked:
    """The part of `subprocess.Popen` that the tests use."""

    def __init__(self, pid, args, reap):
        self.pid, self.args, self._reap = pid, args, reap
        self._descriptor, self._code = os.pidfd_open(pid), None
        self._lock = threading.Lock()

    def poll(self):
        with self._lock:
            if self._code is None and _has_ended(self._descriptor, 0):
                self._code = self._reap(self.pid)
                os.close(self._descriptor)
            return self._code

    def wait(self, timeout=None):
        if self.poll() is None and not _has_ended(self._descriptor, timeout):
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.poll()

    def send_signal(self, number):
        with self._lock:
            if self._code is None:
                signal.pidfd_send_signal(self._descriptor, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _has_ended(descriptor, seconds):
    ending = select.poll()
    ending.register(descriptor, select.POLLIN)
    return bool(ending.poll(None if seconds is None else 1000 * seconds))


def _fork_on_request(descriptor, *modules):
    """Answers an order with a new pid, and a pid with its exit code. Only children return."""
    gc.disable()
    for module in modules:
        importlib.import_module(module)
    # A child's collector would copy every page that holds an object.
    gc.freeze()
    gc.enable()
    with Connection(int(descriptor)) as connection:
        while True:
            try:
                request = connection.recv()
            except EOFError:
                sys.exit()
            if isinstance(request, int):
                connection.send(os.waitstatus_to_exitcode(os.waitpid(request, 0)[1]))
            elif pid := os.fork():
                connection.send(pid)
            else:
                return request


def _run_as_python(words, variables, cwd, stdout, stderr):
    """The process then ends as any other does, with its threads joined and `atexit` called."""
    for descriptor, path in (1, stdout), (2, stderr):
        with path.open("a") as file:
            os.dup2(file.fileno(), descriptor)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(variables)
    match words:
        case ["-m", module, *arguments]:
            sys.argv[:], sys.path[:0] = [module, *arguments], [str(cwd)]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case ["-c", code, *arguments]:
            sys.argv[:], sys.path[:0] = ["-c", *arguments], [""]
            exec(code, {"__name__": "__main__"})
        case [script, *_]:
            sys.argv[:], sys.path[:0] = words, [str(Path(script).absolute().parent)]
            runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    _run_as_python(*_fork_on_request(*sys.argv[1:]))
