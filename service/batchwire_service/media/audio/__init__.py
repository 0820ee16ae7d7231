"""Decoding, resampling and cropping audio. It needs the `audio` extra; start at `decoding`."""

from typing import TYPE_CHECKING

from batchwire_service.config.audio import AudioSettings
from batchwire_service.config.dataset import DatasetSettings
from batchwire_service.core.errors import DataError, missing_extra

if TYPE_CHECKING:
    from batchwire_service.media.audio.decoding import AudioDecoder


def decoder(settings: DatasetSettings) -> "AudioDecoder":
    """Makes the decoder for a dataset's `audio` setting, importing the extra's libraries."""
    try:
        with missing_extra("audio", "audio"):
            from batchwire_service.media.audio.decoding import AudioDecoder
    except OSError as error:
        # Some platforms have no wheel of soundfile with the library inside.
        raise DataError(
            f"The setting `audio` needs libsndfile, which did not load: {error}. "
            "Install it on the server, as with `apt install libsndfile1`."
        ) from error
    return AudioDecoder(settings.audio or AudioSettings(), settings.max_row_size)
