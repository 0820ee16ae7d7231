"""The parts of an `hf://datasets/` URL, as `HfFileSystem` spells it."""

import re
from typing import NamedTuple
from urllib.parse import unquote

from batchwire_service.core.errors import DataError

_PREFIX = "hf://datasets/"
# Only the Hub's own references may hold a bare slash. Any other has it as %2F.
_URL = re.compile(
    rf"({_PREFIX}([\w.-]+/[\w.-]+)(?:@(refs/convert/[\w.-]+|refs/pr/\d+|[^/]+))?)(?:/(.*))?"
)


class Address(NamedTuple):
    """A place in a repository. `top` is the URL of the repository's root, as it was written."""

    top: str
    repository: str
    revision: str | None
    path: str


def is_dataset(url: str) -> bool:
    return f"{url}/".startswith(_PREFIX)


def parse(url: str) -> Address | None:
    found = _URL.fullmatch(url)
    if not found:
        return None
    return Address(found[1], found[2], found[3] and unquote(found[3]), (found[4] or "").strip("/"))


def with_revision(url: str, version: int | str | None) -> tuple[Address, str]:
    """Parses a URL, and picks the revision: the URL's, else the `version` setting, else `main`."""
    address = parse(url)
    if address is None:
        raise DataError(f"{url} names no repository. Write {_PREFIX}OWNER/NAME[@REVISION][/PATH].")
    if version is not None and address.revision not in (None, str(version)):
        raise DataError(
            f"{url} names the revision {address.revision!r}, but the dataset setting `version` "
            f"is {version!r}. Leave one of them out."
        )
    return address, address.revision or ("main" if version is None else str(version))
