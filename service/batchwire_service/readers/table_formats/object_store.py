"""Options for Rust's `object_store`, through which the Delta and Lance libraries reach S3."""

import contextlib
import os
from pathlib import Path
from urllib.parse import quote

import pyarrow.fs

from batchwire_service.readers.table_formats.base import TableFolder
from batchwire_service.storage import urls
from batchwire_service.storage.s3 import endpoint_of

_ROLES = (
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
)
_PROFILES = {
    "AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials",
    "AWS_CONFIG_FILE": "~/.aws/config",
}


def url(folder: TableFolder) -> str:
    """A table's URL, percent-encoded, since the libraries decode it."""
    return quote(folder.root, "/:") if urls.scheme(folder.root) else Path(folder.root).as_uri()


def options(folder: TableFolder) -> dict[str, str]:
    """The storage options that point a library at the store that batchwire has listed."""
    scheme, settings = urls.scheme(folder.root), folder.settings
    if scheme is None:
        return {}
    if scheme != "s3":
        raise folder.error(
            f"such tables are read from disk and from s3://, and not from {scheme}://",
            "Copy it to either.",
        )
    bucket, endpoint = folder.root.split("/")[2], endpoint_of(settings.endpoint)
    region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION") or "us-east-1"
    if endpoint is None:
        # Unlike pyarrow, these clients do not follow a bucket to its region.
        with contextlib.suppress(OSError):
            region = pyarrow.fs.resolve_s3_region(bucket)
    found = {
        "aws_region": region,
        "aws_virtual_hosted_style_request": str(settings.virtual_hosted).lower(),
        "connect_timeout": "4s",
    }
    if endpoint:
        # With virtual-hosted addresses, they take the endpoint for the bucket's own.
        own = endpoint.replace("://", f"://{bucket}.", 1) if settings.virtual_hosted else endpoint
        # They read the variables too, and each has to be overruled under its own name.
        found |= dict.fromkeys(("aws_endpoint", "aws_endpoint_url", "aws_endpoint_url_s3"), own)
        found["allow_http"] = str(own.startswith("http://")).lower()
    if _has_no_credentials():
        # They would ask for an instance's role, whatever AWS_EC2_METADATA_DISABLED says.
        found["aws_skip_signature"] = "true"
    return found


def _has_no_credentials() -> bool:
    if os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() != "true":
        return False
    profiles = (Path(os.environ.get(name) or path) for name, path in _PROFILES.items())
    given = any(map(os.environ.get, ("AWS_ACCESS_KEY_ID", *_ROLES)))
    return not given and not any(path.expanduser().is_file() for path in profiles)
