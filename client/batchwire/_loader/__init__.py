"""`Loader` and what runs a pass: the pipeline, prefetching, reports and out-of-memory retries."""
