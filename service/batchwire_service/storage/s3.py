"""S3 and the stores that speak its protocol: connecting, and what their errors mean."""

import contextlib
import os
import re
import uuid
from datetime import datetime

import pyarrow as pa
import pyarrow.fs

from batchwire_service.core.errors import DataError, UnreachableError
from batchwire_service.storage import threads, urls
from batchwire_service.storage.base import Location, NoSuchPathError
from batchwire_service.storage.remote import Remote
from batchwire_service.storage.retries import Retries, attempts

# A request cannot be interrupted, so these are also how long a stopping server may have to wait.
_CONNECT_SECONDS, _SILENCE_SECONDS = 4, 8
_ATTEMPTS_FOR_A_PAGE = 2

_SECRETS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_ELSEWHERE = re.compile(r"the bucket is located in '([\w-]+)'")
# Pyarrow raises a bare OSError for everything, so the text is all that there is to go by.
_TRANSIENT = re.compile(
    r"AWS Error (NETWORK_CONNECTION|SLOW_DOWN|THROTTLING|SERVICE_UNAVAILABLE|INTERNAL_FAILURE"
    r"|REQUEST_TIMEOUT|\w+ \(HTTP status (5\d\d|408|429)\))"
)
_TLS = re.compile(r"curlCode: (60|77)\b|wrong version number")
_REFUSED = re.compile(
    r"AWS Error (ACCESS_DENIED|INVALID_ACCESS_KEY_ID|SIGNATURE_DOES_NOT_MATCH"
    r"|\w+ \(HTTP status 40[13]\))|ExpiredToken|InvalidToken"
)
# Stores have no common code for this. These are Alibaba's and Volcengine's, and the usual words.
_BY_HOST_ONLY = re.compile(
    r"SecondLevelDomainForbidden|InvalidPathAccess|virtual[- ]?host|path[- ]?style", re.IGNORECASE
)


def endpoint_of(setting: str | None) -> str | None:
    """The store's endpoint, from the setting or the variables. None means AWS itself."""
    for name in () if setting else ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"):
        if value := os.environ.get(name):
            try:
                return urls.checked_endpoint(value)
            except ValueError as error:
                raise DataError(f"Bad value for {name}: {error}.") from None
    return setting


def without_secrets(text: str) -> str:
    """Replaces the AWS credentials in the text of an error, since a store may quote them."""
    for secret in filter(None, map(os.environ.get, _SECRETS)):
        text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "...", text)
    return text


class S3(Remote):
    """An S3 bucket. As in the AWS tools, a key in a URL is not percent-decoded."""

    keeps_handles = True
    decodes_urls = False
    marks_folders = True

    def __init__(self, location: Location, retries: Retries) -> None:
        self.url = location.path.rstrip("/")
        self.retries = retries
        self.root = self.url.partition("://")[2]
        self._bucket = self.root.partition("/")[0]
        self._endpoint = endpoint_of(location.endpoint)
        self._virtual_hosted = location.virtual_hosted
        region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
        # With no region, the client would ask the cloud's metadata service for one.
        self._connect(region or ("us-east-1" if self._endpoint else None))

    def info(self, path: str) -> pyarrow.fs.FileInfo:
        """Looks up a path. If the store says that the bucket is in another region, goes there."""
        with self._asking(path):
            try:
                return self._filesystem.get_file_info(path)
            except OSError as error:
                if not (elsewhere := _ELSEWHERE.search(str(error))):
                    raise self._with_reason(error, path) from None
            self._connect(elsewhere[1])
            return self._filesystem.get_file_info(path)

    def missing(self, url: str) -> DataError:
        # Credentials may be good for one prefix and not for the bucket.
        with contextlib.suppress(DataError):
            if self.info(self._bucket).type == pyarrow.fs.FileType.NotFound:
                return self._explain("NO_SUCH_BUCKET", url)
        # A store that ignores the host name takes the key's first folder for the bucket.
        if self._endpoint and self._virtual_hosted:
            return NoSuchPathError(
                f"{url} does not exist. Check the path, and that the store takes the bucket by "
                "host name, as `virtual_hosted` says."
            )
        return super().missing(url)

    def _with_reason(self, error: OSError, path: str) -> OSError:
        """Replaces the error of a HEAD request if the store wants virtual-hosted addresses.

        An answer to HEAD has no body, and so no reason. A listing is tried, whose answer has one.
        """
        if self._endpoint and not _TRANSIENT.search(str(error)):
            # Nothing lies under this name, so the answer is short.
            nothing = pyarrow.fs.FileSelector(f"{path}/{uuid.uuid4().hex}", allow_not_found=True)
            try:
                self._filesystem.get_file_info(nothing)
            except OSError as other:
                if _BY_HOST_ONLY.search(str(other).partition(" operation:")[2]):
                    return other
        return error

    def _connect(self, region: str | None) -> None:
        """Makes two clients. Only that for listings retries, to repeat just the failed page."""
        # A client has as many connections as Arrow has I/O threads, which start only when used.
        pa.set_io_thread_count(max(pa.io_thread_count(), threads.CONNECTIONS))
        bundle = os.environ.get("AWS_CA_BUNDLE")
        self._filesystem, self._lister = (
            pyarrow.fs.S3FileSystem(
                region=region,
                endpoint_override=self._endpoint,
                force_virtual_addressing=self._virtual_hosted,
                connect_timeout=_CONNECT_SECONDS,
                request_timeout=_SILENCE_SECONDS,
                retry_strategy=pyarrow.fs.AwsStandardS3RetryStrategy(count),
                **({"tls_ca_file_path": bundle} if bundle else {}),
            )
            for count in (1, min(_ATTEMPTS_FOR_A_PAGE, attempts()))
        )

    def _version(self, handle: pa.NativeFile, path: str) -> tuple[int, bytes | None]:
        """An object's time and ETag, from the HEAD request that opened the handle."""
        headers = handle.metadata()
        modified = datetime.fromisoformat(headers["Last-Modified"].decode())
        return int(modified.timestamp()) * 10**9, headers.get("ETag")

    def _explain(self, reason: str, url: str) -> DataError:
        store = self._endpoint or "AWS"
        said = re.sub(r".*? operation: ?(curlCode: \d+, )?|; Details.*| \(Request ID.*", "", reason)
        # Some answers, such as those to HEAD, have only a status.
        code = re.search("AWS Error (.*?) during", reason)
        if code and said in ("", "No response body"):
            said = code[1].removeprefix("UNKNOWN ").strip("()")
        said = without_secrets(said).rstrip(".")
        if code and _BY_HOST_ONLY.search(said) and not _TRANSIENT.search(reason):
            remedy = (
                "Check that the endpoint is a host name and no IP address, and that the bucket's "
                "name can be part of one."
                if self._virtual_hosted
                else "Give the dataset the setting virtual_hosted = true."
            )
            return DataError(
                f"Cannot read {url}: {store} takes only virtual-hosted addresses ({said}). {remedy}"
            )
        if self._endpoint and self._virtual_hosted:
            store += f", asked for {self._bucket!r} by host name as `virtual_hosted` says,"
        if "NO_SUCH_BUCKET" in reason:
            return DataError(
                f"Cannot read {url}: {store} has no bucket {self._bucket!r}. "
                "Check its name, and the dataset setting `endpoint`."
            )
        if _REFUSED.search(reason):
            return DataError(
                f"Cannot read {url}: {store} refused access ({said}). Check AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY, or the profile or role in use, which needs s3:ListBucket "
                "and s3:GetObject."
            )
        if _TLS.search(reason):
            return DataError(
                f"Cannot read {url}: TLS with {store} failed ({said}). Check the endpoint's "
                "scheme, or name the store's certificate authority in AWS_CA_BUNDLE."
            )
        if _TRANSIENT.search(reason):
            return UnreachableError(
                f"Cannot read {url}: {store} is unreachable or failing ({said}). Check the store, "
                "the network, and the dataset setting `endpoint` or AWS_ENDPOINT_URL."
            )
        return DataError(
            f"Cannot read {url} from {store.rstrip(',')}: {said}. "
            "Check the URL, the credentials, AWS_REGION and the dataset setting `endpoint`."
        )
