"""Have aiohttp send a write as we spell it, once. It takes a DELETE to be safe to repeat."""

from typing import Any

import aiohttp

from kconflict._clients.base import Request


async def _fail_for_good(request: Any, send: Any) -> Any:
    try:
        return await send(request)
    except (aiohttp.ClientOSError, aiohttp.ServerDisconnectedError) as error:
        # The base class is not among those that the session retries.
        raise aiohttp.ClientConnectionError(str(error)) from error


class SendOnce:
    """This stands in for a ClientSession during one write."""

    def __init__(self, session: Any, request: Request) -> None:
        self._session = session
        self._request = request

    def request(self, **options: Any) -> Any:
        request = self._request
        options.update(
            data=request.content, headers=request.over(options["headers"]), allow_redirects=False
        )
        if hasattr(self._session, "_middlewares"):  # From aiohttp 3.12.
            options["middlewares"] = (_fail_for_good, *(self._session._middlewares or ()))
        return self._session.request(**options)
