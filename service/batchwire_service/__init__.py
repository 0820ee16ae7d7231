"""The batchwire server. Run it with `batchwire serve`, or from Python with `local`."""

from batchwire_service.app.local import local

__all__ = ["local"]
