"""Delta Lake, Iceberg and Lance tables, whose metadata says which rows are current."""

from batchwire_service.core.errors import DataError
from batchwire_service.ingest.layouts.base import DatasetFiles, Listing


def find(listing: Listing) -> DatasetFiles | None:
    if any("_delta_log" in file.relative.split("/") for file in listing.files):
        raise DataError(
            f"{listing.settings.path} is a Delta table, whose files include deleted rows. "
            "Export it as Parquet."
        )
    return None
