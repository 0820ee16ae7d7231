"""Cutting clips from videos. It needs the `video` extra.

Preparing turns a file into an `IndexedVideo`, by `indexing` or `reencoding`. `clips` decodes one.
"""

from batchwire_service.config.dataset import VideoSettings
from batchwire_service.core.errors import missing_extra


def encoder_stamp(settings: VideoSettings | None) -> str | None:
    """A hash that tells this machine's re-encoding from others, if the settings ask for one."""
    if not settings or settings.cache != "reencoded":
        return None
    with missing_extra("video", "video"):
        from batchwire_service.media.video import reencoding
    return reencoding.stamp()
