"""Pick the adapter for a read call."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from kconflict._transport.clients import dynamic, kr8s, lightkube, official
from kconflict._transport.clients.base import Handle

_MAX_WRAPPERS = 50
_FORMS = """\
Pass a client's own read method, uncalled, followed by its arguments:
    (apps.read_namespaced_deployment, "web", "default")
    (custom.get_namespaced_custom_object, "example.com", "v1", "default", "widgets", "web")
    (dynamic_resource.get, name="web", namespace="default")
    (lightkube_client.get, Deployment, "web", namespace="default")
    (kr8s.objects.Deployment.get, "web", namespace="default")
For any other call, put the read and the write in one function under \
@kconflict.retry_on_conflict. In tests, use a real client on kconflict.testing.FakeApiServer \
instead of a mock."""


def handle_for(
    read: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], *, is_async: bool
) -> Handle:
    ref, other = ("AsyncObjectRef", "ObjectRef") if is_async else ("ObjectRef", "AsyncObjectRef")
    try:
        handle = _unwrap_and_adapt(read, args, kwargs)
    except TypeError as error:
        raise TypeError(f"{ref} cannot use this read call. {error}\n{_FORMS}") from None
    if handle.adapter.is_async != is_async:
        given = "a sync" if is_async else "an async"
        raise TypeError(f"{ref} cannot use a call of {given} client. Use {other}.\n{_FORMS}")
    return handle


def _unwrap_and_adapt(read: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Handle:
    for _ in range(_MAX_WRAPPERS):
        if isinstance(read, functools.partial):
            read, args, kwargs = read.func, (*read.args, *args), {**read.keywords, **kwargs}
            continue
        if inspect.ismethod(read):
            for adapt in (official.adapt, dynamic.adapt, lightkube.adapt, kr8s.adapt):
                handle = adapt(read.__self__, read.__name__, args, kwargs)
                if handle is not None:
                    return handle
        if not hasattr(read, "__wrapped__"):
            break
        read = read.__wrapped__
    raise TypeError("The matching write calls cannot be worked out from it.")
