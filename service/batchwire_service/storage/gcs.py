"""Google Cloud Storage, with a quick and clear error when there are no credentials."""

import re

import pyarrow as pa

from batchwire_service.core.errors import DataError
from batchwire_service.storage.remote import Remote, connect, one_line
from batchwire_service.storage.retries import Retries

# Without credentials the client asks the metadata server of Google's machines, and by default goes
# on asking for 15 minutes. This much is left for a server that is there but slow to start.
_PROBE_SECONDS = 3
_NO_TOKEN = "Could not create a OAuth2 access token"


class Gcs(Remote):
    """A bucket of Google Cloud Storage.

    Its client retries without credentials as it would in an outage. So one short request checks
    the credentials first, and after that the client's own retries are left to work.
    """

    def __init__(self, url: str, retries: Retries) -> None:
        super().__init__(url, retries)
        impatient, _ = connect(url, f"?retry_limit_seconds={_PROBE_SECONDS}")
        try:
            impatient.get_file_info(self.root)
        except (OSError, pa.ArrowException) as error:
            if _NO_TOKEN in str(error):
                raise self._explain(one_line(error), self.url) from None

    def _explain(self, reason: str, url: str) -> DataError:
        if _NO_TOKEN not in reason:
            return super()._explain(reason, url)
        said = re.sub(r".*message was: |\)? ?error_info=.*|\)$", "", reason)
        return DataError(
            f"Cannot read {url}: there are no Google credentials that work ({said}). Name a key "
            "file in GOOGLE_APPLICATION_CREDENTIALS, or run "
            "`gcloud auth application-default login`. "
            f"For a public bucket, write {url.replace('://', '://anonymous@', 1)}."
        )
