"""Columns of Parquet and Arrow files that pyarrow alone would give wrong, flat or undecoded."""

from batchwire_service.readers.column_types.decoders import TypeDecoder, decoders
from batchwire_service.readers.column_types.stored import Path, StoredSchema

__all__ = ["Path", "StoredSchema", "TypeDecoder", "decoders"]
