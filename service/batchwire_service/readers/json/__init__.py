"""JSON Lines, a JSON array, or objects one after another.

`framing` cuts a file into rows. `fast` has Arrow parse many of them under the schema known so far.
What Arrow refuses or might misread goes row by row through `syntax` and `inference`, which define
what is valid and widen the schema.
"""

from batchwire_service.readers.json.reader import Json

__all__ = ["Json"]
