"""The two thread pools that talk to stores: `requests` for single requests, and `tasks`.

A task may wait for requests, but a request never waits for a task, so neither pool can deadlock.
"""

from concurrent.futures import ThreadPoolExecutor

# One connection to S3 gives under 100 MB/s, or some thirty small objects a second.
CONNECTIONS = 64
TASKS = 32

requests = ThreadPoolExecutor(CONNECTIONS, "batchwire-request")
tasks = ThreadPoolExecutor(TASKS, "batchwire-fetch")
