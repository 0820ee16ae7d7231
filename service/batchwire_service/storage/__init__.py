"""Files behind a URL: S3, and whatever else `pyarrow.fs` opens."""
