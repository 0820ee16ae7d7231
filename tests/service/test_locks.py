"""Waiting for a cache entry that another server has locked."""

import signal
import subprocess
import sys
import threading

import pytest

from batchwire import BatchwireError
from batchwire_service.cache import locks

HOLDER = """
import pathlib, sys
from batchwire_service.cache import locks
with locks.held(pathlib.Path(sys.argv[1]), lambda: None):
    print(flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def holder(tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "_SILENCE_SECONDS", 3)
    command = [sys.executable, "-c", HOLDER, tmp_path / "a.entry"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        yield process
        process.kill()


def test_a_slow_holder_is_waited_for(tmp_path, holder):
    threading.Timer(4.5, holder.stdin.close).start()
    with locks.held(tmp_path / "a.entry", lambda: None):
        assert holder.stdin.closed
    assert not list(tmp_path.glob("*.pulse"))


def test_a_frozen_holder_is_given_up_on(tmp_path, holder):
    holder.send_signal(signal.SIGSTOP)
    with (
        pytest.raises(BatchwireError, match=r"locked .*a\.entry.*--cache-dir"),
        locks.held(tmp_path / "a.entry", lambda: None),
    ):
        pass
