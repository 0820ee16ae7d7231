"""Files and folders that only the server's user can read, whatever the umask."""

import contextlib
import os
from pathlib import Path
from typing import BinaryIO

FILE, FOLDER = 0o600, 0o700


def make_folder(path: Path) -> None:
    """Creates a folder. Missing parents are private too, and one that exists keeps its mode."""
    if not path.parent.exists():
        make_folder(path.parent)
    path.mkdir(FOLDER, exist_ok=True)


def descriptor(path: Path | str) -> int:
    """Opens a file to append to."""
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, FILE)


def appending(path: Path) -> BinaryIO:
    return os.fdopen(descriptor(path), "ab")


def write(path: Path, content: bytes) -> None:
    """Replaces a file in one step, so that no reader sees a part of it."""
    pending = path.with_name(f"{path.name}.{os.urandom(8).hex()}")
    try:
        with appending(pending) as file:
            file.write(content)
        pending.replace(path)
    finally:
        pending.unlink(missing_ok=True)


def seal(path: Path) -> None:
    """Takes all access to a file or folder from other users, if this user may."""
    with contextlib.suppress(OSError):
        if not path.is_symlink() and path.stat().st_mode & 0o077:
            path.chmod(FOLDER if path.is_dir() else FILE)
            for child in path.iterdir() if path.is_dir() else ():
                seal(child)
