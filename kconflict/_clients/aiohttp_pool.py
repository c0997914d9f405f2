"""Make aiohttp send a write exactly once, with our bytes. By itself it would resend a DELETE."""

from typing import Any

import aiohttp

from kconflict._clients.base import Request


async def _fail_for_good(request: Any, send: Any) -> Any:
    try:
        return await send(request)
    except (aiohttp.ClientOSError, aiohttp.ServerDisconnectedError) as error:
        # Raise the base class, which the session does not retry.
        raise aiohttp.ClientConnectionError(str(error)) from error


class SendOnce:
    """Replaces a client's ClientSession for one write, to prevent a resend or a redirect."""

    def __init__(self, session: Any, request: Request) -> None:
        self._session = session
        self._request = request

    def request(self, **options: Any) -> Any:
        request = self._request
        options.update(
            data=request.content, headers=request.over(options["headers"]), allow_redirects=False
        )
        if hasattr(self._session, "_middlewares"):  # Middlewares exist from aiohttp 3.12.
            options["middlewares"] = (_fail_for_good, *(self._session._middlewares or ()))
        return self._session.request(**options)
