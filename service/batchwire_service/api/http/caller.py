"""Telling a route that its caller has left, so that a hung transform does not keep its thread."""

import asyncio
from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import Depends, Request

from batchwire_service.core.errors import NotReadyError
from batchwire_service.tables.base import Check


async def _watch(request: Request) -> AsyncIterator[Check]:
    async def departure() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass

    def check() -> None:
        if departed.done():
            raise NotReadyError("The caller has left.")

    departed = asyncio.create_task(departure())
    try:
        yield check
    finally:
        departed.cancel()


# A route's argument of this type raises, on any thread, once nobody waits for the answer.
CallerCheck = Annotated[Check, Depends(_watch)]
