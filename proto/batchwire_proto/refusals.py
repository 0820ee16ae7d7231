"""Why a server refused a call. It says so in the trailing metadata, beside the status."""

from enum import StrEnum

KEY = "batchwire-reason"


class Reason(StrEnum):
    """The values under `KEY`. A client treats one that it does not know as it would none."""

    FULL = "full"
    LIMIT = "limit"
    INVALID = "invalid"
    NOT_FOUND = "not-found"
    PREPARING = "preparing"
    STOPPING = "stopping"
    UNAVAILABLE = "unavailable"
    DATA = "data"
    UNAUTHENTICATED = "unauthenticated"
    TICKET = "ticket"
    INTERNAL = "internal"
