"""The `source_cache` setting: reading a Python source once, and serving its rows as stored data.

A worker writes the rows to a *spool*, a temporary folder of Arrow files. Those are prepared as any
files are, and then deleted. Their listing is kept, and finds the prepared rows at the next start.
"""
