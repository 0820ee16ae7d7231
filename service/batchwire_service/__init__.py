"""The batchwire server. Run it with `batchwire serve`, or from Python with `local`."""

from batchwire_service.core import installation as _installation

_installation.check()

from batchwire_service.app.local import local  # noqa: E402

__all__ = ["local"]
