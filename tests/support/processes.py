"""Running commands, and waiting on a condition."""

import os
import subprocess
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return result


def pid_once_exists(path):
    """For a worker to call."""
    eventually(path.exists)
    time.sleep(0.01)
    return os.getpid()


def has_ended(process):
    """An orphan stays a zombie where the first process reaps none."""
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def run(*command, env=None, timeout=150, **options):
    return subprocess.run(
        list(map(str, command)),
        capture_output=True,
        text=True,
        timeout=timeout,
        env={**os.environ, **(env or {})},
        **options,
    )


def succeed(*command, **options):
    done = run(*command, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def pid_holding(size):
    pid_holding.held = b"x" * size
    return os.getpid()
