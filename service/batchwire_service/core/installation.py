"""Refusing to run if `batchwire-client` has replaced or deleted the protocol's files.

`batchwire` and `batchwire-client` both install `batchwire_proto`, and installers let the later one
overwrite it, and either one delete it. So this module imports nothing of the project.
"""

import base64
import hashlib
from importlib.util import find_spec
from pathlib import Path

_REMEDY = "Run `pip uninstall batchwire batchwire-client`, and install batchwire alone again."


def check() -> None:
    """Raises `ImportError` unless the protocol is the one that was installed with this server."""
    protocol = find_spec("batchwire_proto")
    # A folder that is left empty is found too, but has no origin.
    if protocol is None or protocol.origin is None:
        raise ImportError(
            f"Part of batchwire is missing. Uninstalling batchwire-client removes it. {_REMEDY}"
        )
    site = Path(protocol.origin).parents[1]
    if any(site.glob("batchwire_client-*.dist-info")) and not _is_own(site):
        raise ImportError(
            f"batchwire-client of another version has replaced part of batchwire. {_REMEDY}"
        )


def _is_own(site: Path) -> bool:
    """Whether the protocol's files have this server's hashes. Two commits may share a version."""
    from importlib import metadata

    found = next(iter(metadata.distributions(name="batchwire")), None)
    if found is None:  # The server runs from a source tree.
        return True
    return all(
        _digest(site / file, file.hash.mode) == file.hash.value
        for file in found.files or ()
        if file.hash and file.parts[0] == "batchwire_proto"
    )


def _digest(path: Path, algorithm: str) -> str | None:
    """A file's hash in the form that an installer records, or None if the file is missing."""
    if not path.exists():
        return None
    digest = hashlib.new(algorithm, path.read_bytes()).digest()
    return base64.urlsafe_b64encode(digest).rstrip(b"=").decode()
