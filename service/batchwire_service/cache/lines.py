"""JSON values as lines of a cache's records. A line that is cut or damaged is never misread."""

import base64
import json
import zlib
from typing import Any


def encoded(value: object) -> bytes:
    return base64.b64encode(zlib.compress(json.dumps(value).encode(), 1)) + b"\n"


def decoded(line: bytes) -> Any:
    """The value of one line, or None if the line is not whole, which zlib's checksum shows."""
    try:
        value = json.loads(zlib.decompress(base64.b64decode(line)))
    except (ValueError, zlib.error):
        return None
    return value if line.endswith(b"\n") else None
