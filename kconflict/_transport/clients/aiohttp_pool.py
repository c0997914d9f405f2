"""Keep aiohttp from resending a DELETE, which it takes to be safe to repeat."""

from typing import Any

import aiohttp


async def _fail_for_good(request: Any, send: Any) -> Any:
    try:
        return await send(request)
    except (aiohttp.ClientOSError, aiohttp.ServerDisconnectedError) as error:
        # The base class is not among those that the session retries.
        raise aiohttp.ClientConnectionError(str(error)) from error


class SendOnce:
    """Stands in for a ClientSession during one request."""

    def __init__(self, session: Any) -> None:
        self._session = session

    def request(self, **options: Any) -> Any:
        if hasattr(self._session, "_middlewares"):  # From aiohttp 3.12.
            options["middlewares"] = (_fail_for_good, *(self._session._middlewares or ()))
        return self._session.request(**options)
