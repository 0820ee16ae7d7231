"""The HTTP requests made of the Hub, and the translation of their errors. None is retried here.

Requests go through the session of `huggingface_hub`, which finds the token and drops it when a
request is redirected to another host. That library's own calls for listing and reading are not
used: they wait without a time limit, sleep between retries where a stopping server cannot wake
them, or keep a copy of each file.
"""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import quote, urlsplit

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    hf_raise_for_status,
    httpx,
    parse_ratelimit_headers,
)

from batchwire_service.core.errors import DataError, UnreachableError
from batchwire_service.storage.remote import one_line
from batchwire_service.storage.retries import RateLimitedError

# A request cannot be interrupted, so this is also how long a stopping server may have to wait.
_SILENCE_SECONDS = 10
_TIMEOUT = httpx.Timeout(_SILENCE_SECONDS, pool=None)

# Has a `type`, which is "file" or "directory", a `path` and a `size`.
Entry = dict[str, Any]


class Client:
    """Makes the requests for one repository. Each call takes the `url` for its errors to name."""

    def __init__(self, repository: str, revision: str) -> None:
        self.endpoint = (os.environ.get("HF_ENDPOINT") or constants.ENDPOINT).rstrip("/")
        if not re.fullmatch(r"https?://[^@?#\s]+", self.endpoint):
            raise DataError(
                "Bad value for HF_ENDPOINT: write a URL such as https://hub.example.com, and put "
                "credentials in HF_TOKEN."
            )
        self._repository, self._revision = repository, revision
        self._api = f"{self.endpoint}/api/datasets/{repository}"
        self._token = huggingface_hub.get_token()
        # The HTTP library would refuse such a header, and quote it.
        if self._token and not re.fullmatch("[!-~]+", self._token):
            raise DataError("Bad value for HF_TOKEN: it has a space or another stray character.")

    def commit(self, url: str) -> str:
        """The hash of the commit that the revision points to now."""
        api = huggingface_hub.HfApi(self.endpoint, library_name="batchwire")
        with self._asking(url):
            info = api.dataset_info(
                self._repository, revision=self._revision, expand=["sha"], timeout=_SILENCE_SECONDS
            )
            if not info.sha:
                raise ValueError("it names no commit")
        return info.sha

    def entries(self, url: str, commit: str, paths: Sequence[str]) -> list[Entry]:
        """Looks up some paths, and gives an entry for each that exists."""
        route = f"{self._api}/paths-info/{commit}"
        with self._asking(url), self._request("POST", route, data={"paths": paths}) as response:
            response.read()
            return list(response.json())

    def page(self, url: str, commit: str, folder: str, query: str) -> tuple[list[Entry], str]:
        """One page of a folder's entries, and the query for the next, which is empty at the end.

        Only the query is taken from the link, since a mirror may link to the Hub itself.
        """
        route = f"{self._api}/tree/{commit}/{quote(folder, safe='')}".rstrip("/")
        with self._asking(url), self._request("GET", f"{route}?{query}") as response:
            response.read()
            following = response.links.get("next", {}).get("url", "")
            return list(response.json()), urlsplit(following).query

    def read_into(self, url: str, commit: str, path: str, start: int, target: memoryview) -> int:
        """Reads a range of a file into `target`, and gives how many bytes came."""
        route = huggingface_hub.hf_hub_url(
            self._repository, path, repo_type="dataset", revision=commit, endpoint=self.endpoint
        )
        span = f"{start}-{start + len(target) - 1}"
        headers = {"Range": f"bytes={span}", "Accept-Encoding": "identity"}
        with self._asking(url), self._request("GET", route, headers) as response:
            # A mirror may ignore the range, and send the file from its start.
            skip = 0 if response.status_code == httpx.codes.PARTIAL_CONTENT else start
            sent = response.headers.get("Content-Range", f"bytes {span}/")
            if not sent.startswith(f"bytes {span}/"):
                raise ValueError(f"it sent {sent} when asked for {span}")
            count = 0
            for chunk in response.iter_bytes():
                wanted = memoryview(chunk)[skip:][: len(target) - count]
                target[count : count + len(wanted)] = wanted
                skip, count = max(0, skip - len(chunk)), count + len(wanted)
                # An answer that is read to its end leaves its connection for the next request.
                if count == len(target) and "Content-Range" not in response.headers:
                    break
        return count

    @contextlib.contextmanager
    def _request(
        self, method: str, route: str, headers: dict[str, str] | None = None, **options: Any
    ) -> Iterator[httpx.Response]:
        headers = build_hf_headers(library_name="batchwire", headers=headers)
        session = huggingface_hub.get_session()
        with session.stream(
            method, route, headers=headers, timeout=_TIMEOUT, **options
        ) as response:
            hf_raise_for_status(response)
            # The library lets a redirect pass that leads nowhere.
            if not response.is_success:
                raise ValueError(f"it answered with status {response.status_code}")
            yield response

    @contextlib.contextmanager
    def _asking(self, url: str) -> Iterator[None]:
        """A context for a request, which translates the library's errors.

        The original error is not chained, since its text may hold a signed address.
        """
        try:
            yield
        except errors.OfflineModeIsEnabled:
            raise DataError(f"Cannot read {url}: HF_HUB_OFFLINE is set. Unset it.") from None
        except errors.HfHubHTTPError as error:
            raise self._refusal(error, url) from None
        except errors.HFValidationError as error:
            raise DataError(f"{url} names no repository: {one_line(error)}.") from None
        except httpx.RequestError as error:
            raise self._outage(one_line(error) or type(error).__name__, url) from None
        except (ValueError, KeyError) as error:
            raise DataError(
                f"Cannot read {url}: {self.endpoint} does not answer as the Hub does "
                f"({one_line(error)}). Check HF_ENDPOINT."
            ) from None

    def _outage(self, said: str, url: str) -> UnreachableError:
        return UnreachableError(
            f"Cannot read {url}: {self.endpoint} is unreachable or failing ({said}). "
            "Check the network and HF_ENDPOINT."
        )

    def _refusal(self, error: errors.HfHubHTTPError, url: str) -> DataError:
        """Turns an HTTP error into one with a remedy. An `UnreachableError` may be retried."""
        status, headers = error.response.status_code, error.response.headers
        said = f"status {status} {headers.get('X-Error-Message', '')}".rstrip(". ")
        said = said.replace(self._token, "...") if self._token else said
        page = f"{self.endpoint}/datasets/{self._repository}"
        token = f"{'check that HF_TOKEN is' if self._token else 'set HF_TOKEN to'} a token"
        if isinstance(error, errors.GatedRepoError):
            return DataError(
                f"Cannot read {url}: the repository is gated. Accept its terms at {page}, and "
                f"{token} of that account."
            )
        # The Hub does not tell a stranger whether a repository exists.
        is_stranger = status == httpx.codes.UNAUTHORIZED and not self._token
        if is_stranger or isinstance(error, errors.RepositoryNotFoundError):
            return DataError(
                f"Cannot read {url}: {self.endpoint} has no dataset {self._repository}, or it is "
                f"private. Check its name, or {token} that may read it."
            )
        if isinstance(error, errors.RevisionNotFoundError):
            return DataError(
                f"Cannot read {url}: the repository has no revision {self._revision!r}. Name a "
                "branch, tag or commit, after `@` or in the dataset setting `version`."
            )
        if status == httpx.codes.TOO_MANY_REQUESTS:
            limit, after = parse_ratelimit_headers(headers), headers.get("Retry-After", "")
            seconds = int(after) if after.isdecimal() else 0
            return RateLimitedError(
                f"Cannot read {url}: {self.endpoint} limits the rate of requests. Wait, or set "
                "HF_TOKEN to the token of an account with a higher limit.",
                limit.reset_in_seconds if limit and not limit.remaining else seconds,
            )
        if error.response.is_server_error or status == httpx.codes.REQUEST_TIMEOUT:
            return self._outage(said, url)
        if status in (httpx.codes.UNAUTHORIZED, httpx.codes.FORBIDDEN):
            return DataError(
                f"Cannot read {url}: {self.endpoint} refused access ({said}). "
                f"Look at {page}, and {token} that may read it."
            )
        return DataError(
            f"Cannot read {url} from {self.endpoint}: {said}. Check the path and HF_ENDPOINT."
        )
