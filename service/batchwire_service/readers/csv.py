"""Csv files."""

from batchwire_service.readers.base import FileReader


class Csv(FileReader):
    pass
