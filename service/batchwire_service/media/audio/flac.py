"""The framing of FLAC. Its frames have checksums, so only the header's count needs care."""

import re

from batchwire_service.media.audio import tags
from batchwire_service.media.audio.encoded import EncodedClip
from batchwire_service.media.errors import CUT_SHORT, BadMediaError

MAGIC = re.compile(rb"fLaC")

# The count is the 36 bits that end here. A writer to a pipe leaves it 0.
_COUNT_END, _MAX_COUNT = 26, 2**36 - 1


def inspect(data: memoryview) -> EncodedClip:
    """Makes libsndfile reveal any frames beyond the header's count."""
    if len(data) < _COUNT_END:
        raise BadMediaError(CUT_SHORT)
    head = int.from_bytes(data[:_COUNT_END])
    frames = head & _MAX_COUNT
    if frames in (0, _MAX_COUNT):
        # With no count to stop at, libsndfile would take a tag for a damaged frame.
        return EncodedClip(tags.without_trailing(data))
    # libsndfile stops at the count. Told of one frame more, it shows whether there is one.
    return EncodedClip(data, head=(head + 1).to_bytes(_COUNT_END), frames=frames)
