"""One wrapper for each client, and one for kopf. They only look, and they import nothing."""

import functools
import inspect
import json
import re
import sys
import weakref
from collections.abc import Callable, Hashable
from typing import Any
from urllib.parse import parse_qsl

from kconflict._address import Address
from kconflict._clients.registry import LIBRARIES
from kconflict._concurrency import Lock
from kconflict._follow_up import refusals, table
from kconflict._follow_up.refusals import Place

# The server's own URL can have a path, as behind Rancher, so the last root is the API's.
_ROOT = re.compile(r"(.*)((?<!/namespaces)/(?:api/v1|apis/[^/]+/[^/]+)/.+)")
_WRITES = ("POST", "PUT", "PATCH", "DELETE")

_lock = Lock()
_watchers: weakref.WeakSet[Any] = weakref.WeakSet()  # With none, the wrappers are inert.
_wrappers: weakref.WeakSet[Any] = weakref.WeakSet()
_modules_seen = 0


def start(watcher: object) -> None:
    """Wrap the clients that are loaded, and look for as long as `watcher` lives."""
    global _modules_seen
    with _lock:
        _watchers.add(watcher)
        modules = len(sys.modules)
        wrapped = [_wrap(*seam) for library in LIBRARIES for seam in library.seams]
        wrapped.append(_wrap(KOPF_SEAM[0], "", KOPF_SEAM[1], _kopf))
        _modules_seen = modules if all(wrapped) else 0


def keep_up(watcher: object) -> None:
    """As `start`, but nearly free if nothing was imported since."""
    if len(sys.modules) != _modules_seen or watcher not in _watchers:
        start(watcher)


def stop(watcher: object) -> None:
    _watchers.discard(watcher)
    table.forget(watcher)


def handler_run(handler: str, uid: object) -> Hashable:
    """The runs of one kopf handler on one object. `handler` is as kopf prints it."""
    return "kopf", handler, uid


def _wrap(module_name: str, class_name: str, name: str, wrapper_for: Callable[..., Any]) -> bool:
    """False if the module is there but the method is not, as in the middle of its import."""
    if (module := sys.modules.get(module_name)) is None:
        return True
    # The class, never an instance: ObjectRef copies those, and a copy would call the original.
    holder = getattr(module, class_name, None) if class_name else module
    method = getattr(holder, name, None)
    if not inspect.isfunction(method):
        return False
    if inspect.unwrap(method, stop=_wrappers.__contains__) not in _wrappers:
        wrapper = functools.wraps(method)(
            wrapper_for(method, lambda describe: _look(lambda: _saw(*describe())))
        )
        _wrappers.add(wrapper)
        setattr(holder, name, wrapper)
    return True


def _look(see: Callable[..., None], *args: Any) -> None:
    if _watchers:
        try:
            see(*args)
        except Exception:  # Never the request's problem. At worst, a retry goes unseen.
            return


def _saw(method: str, url: str, query: Any, body: Any, code: int, headers: object) -> None:
    is_write = method in _WRITES
    if not (200 <= code < 300 or code == (409 if is_write else 404)):
        return
    url, _, in_url = url.partition("?")
    parameters = dict(query or ()) | dict(parse_qsl(in_url) if in_url else ())
    if (place := _place(method, url, parameters, body)) is None:
        return
    if code == 409:
        refusals.refused(place, headers, is_create=method == "POST")
        table.refused(place, is_create=method == "POST")
    elif not is_write:
        table.requested(place, wrote=False)
    elif not parameters.get("dryRun") and not (method == "DELETE" and _json(body).get("dryRun")):
        table.requested(place, wrote=True)


def _place(method: str, url: str, parameters: dict[str, Any], body: Any) -> Place | None:
    if (place := _parse(url)) is None or place.name:
        return place
    name = ""
    if method == "POST":
        metadata = _json(body).get("metadata") or {}
        name = metadata.get("name") or metadata.get("generateName", "")
    elif method == "GET":  # kr8s reads one object by listing.
        name = parameters.get("fieldSelector", "").partition("metadata.name=")[2].partition(",")[0]
    return place._replace(name=name) if name else None


@functools.lru_cache(maxsize=512)
def _parse(url: str) -> Place | None:
    if not (split := _ROOT.fullmatch(url)) or not (parts := Address.parse(split[2])):
        return None
    server = refusals.server_of(split[1])
    return Place(server, parts.resource, parts.namespace, parts.name, parts.subresource)


def _json(body: Any) -> dict[str, Any]:
    body = json.loads(body) if body and isinstance(body, str | bytes) else body
    return body if isinstance(body, dict) else {}


def _saw_handler_succeed(kwargs: dict[str, Any]) -> None:
    handler, body = kwargs["handler"], getattr(kwargs["cause"], "body", {})  # An activity has none.
    # One of on.event retries nothing, but prints as a change handler of the same name does.
    if type(handler).__name__ != "WatchingHandler":
        table.succeeded(handler_run(str(handler), body.get("metadata", {}).get("uid")))


def _kopf(invoke_handler: Callable[..., Any], _: object) -> Callable[..., Any]:
    async def watched(*args: Any, **kwargs: Any) -> Any:
        result = await invoke_handler(*args, **kwargs)
        _look(_saw_handler_succeed, kwargs)
        return result

    return watched


KOPF_SEAM = ("kopf._core.actions.execution", "invoke_handler")
