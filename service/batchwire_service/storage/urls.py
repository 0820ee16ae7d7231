"""Telling URLs from paths, and keeping credentials out of them.

A dataset's URL is shown in logs and errors, so one that could hold a secret is refused, and
the refusal does not quote it.
"""

import re

_SCHEME = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]+)://")
# A secret may hold a slash, so this looks past the first. A port is no password.
_PASSWORD = re.compile(r"[^/]*:(?![0-9]+/).*@", re.DOTALL)
_OPTIONS = re.compile(r"\?[\w-]+=")
_VARIABLES = "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"


def scheme(path: str) -> str | None:
    """A URL's scheme in lower case, or None for a local path."""
    found = _SCHEME.match(path)
    return found[1].lower() if found else None


def checked_path(path: str) -> str:
    """Gives `path` back. Raises for a URL with credentials, options or a malformed bucket."""
    if not scheme(path):
        return path
    rest = path.partition("://")[2]
    bucket = rest.partition("/")[0] if scheme(path) == "s3" else None
    if _PASSWORD.match(rest) or (bucket and re.search("[:@]", bucket)):
        raise ValueError(
            f"a URL may not hold credentials. For S3, write s3://BUCKET/KEY and set {_VARIABLES}"
        )
    if _OPTIONS.search(rest):
        raise ValueError(
            "a URL may not hold options after a `?`. For S3, use the dataset setting `endpoint` "
            "and the AWS_* variables"
        )
    if bucket is not None and not re.fullmatch(r"[\w.-]+", bucket):
        raise ValueError("name one bucket, as in s3://BUCKET/KEY")
    return path


def checked_endpoint(endpoint: str) -> str:
    """Gives an endpoint without its last slash. Raises unless it is a plain HTTP or HTTPS URL."""
    if "@" in endpoint:
        raise ValueError(f"an endpoint may not hold credentials. Set {_VARIABLES}")
    if not re.fullmatch(r"https?://[^/?#\s]+(/[^?#\s]*)?", endpoint):
        raise ValueError("write a URL such as https://store.example.com or http://127.0.0.1:9000")
    return endpoint.rstrip("/")
