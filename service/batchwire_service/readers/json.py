"""Json files."""

from batchwire_service.readers.base import FileReader


class Json(FileReader):
    pass
