"""`mode = "stream"`: Parquet served a window of row groups at a time, with no preparing step."""
