"""Keep aiohttp from resending a DELETE, which it takes to be safe to repeat."""

import copy
from typing import Any

import aiohttp


async def _fail_for_good(request: Any, send: Any) -> Any:
    try:
        return await send(request)
    except (aiohttp.ClientOSError, aiohttp.ServerDisconnectedError) as error:
        # The base class is not among those that the session retries.
        raise aiohttp.ClientConnectionError(str(error)) from error


class _SendOnce:
    def __init__(self, session: Any) -> None:
        self._session = session

    def request(self, **options: Any) -> Any:
        if hasattr(self._session, "_middlewares"):  # From aiohttp 3.12.
            options["middlewares"] = (_fail_for_good, *(self._session._middlewares or ()))
        return self._session.request(**options)


def sending_once(api_client: Any) -> Any:
    """A view of a client that has made a request before, and so has its session."""
    client = copy.copy(api_client)
    client.rest_client = rest = copy.copy(client.rest_client)
    rest.pool_manager = _SendOnce(rest.pool_manager)
    rest._effective_retry_options = None  # Or `Configuration.retries` would resend it.
    return client
