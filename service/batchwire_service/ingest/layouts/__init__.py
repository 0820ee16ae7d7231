"""The ways in which a folder may hold a dataset. `ingest/discovery.py` lists them in order."""
