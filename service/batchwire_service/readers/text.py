"""Text files."""

from batchwire_service.readers.base import FileReader


class Text(FileReader):
    pass
