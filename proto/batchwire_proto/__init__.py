"""What the batchwire server and client agree on.

The wire protocol in `batchwire.proto` is public. The Python modules here are not.
"""

VERSION = "0.1.0"
