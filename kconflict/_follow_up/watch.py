"""See the process's requests and kopf's handlers, through one wrapper for each client and kopf.

The wrappers only look, and they import nothing.
"""

import functools
import inspect
import json
import sys
import weakref
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any
from urllib.parse import parse_qsl

from kconflict._address import Address
from kconflict._clients.base import Look, Method, Seam, SeenRequest
from kconflict._clients.registry import LIBRARIES
from kconflict._concurrency import Lock
from kconflict._follow_up import lists, refusals
from kconflict._follow_up.report import RUNNING_HANDLER
from kconflict._follow_up.table import TABLE

KOPF_SEAM = ("kopf._core.actions.execution", "invoke_handler")  # Every handler runs through it.

_WRITES = ("POST", "PUT", "PATCH", "DELETE")

_lock = Lock()
_watchers: weakref.WeakSet[Any] = weakref.WeakSet()  # With none, the wrappers are inert.
_wrappers: weakref.WeakSet[Any] = weakref.WeakSet()
# As of the last `start`: how many modules were loaded, and each (class, method's name, wrapper).
_modules_seen = 0
_in_place: dict[Seam, tuple[object, str, object]] = {}
_adjust_handler: Callable[[Any], Any] | None = None


def start(watcher: object) -> None:
    """Wrap the clients that are loaded, and look for as long as `watcher` lives."""
    global _modules_seen
    with _lock:
        _watchers.add(watcher)
        modules = len(sys.modules)
        wrapped = [_wrap(seam) for library in LIBRARIES for seam in library.seams]
        _modules_seen = modules if all([*wrapped, _wrap(_KOPF)]) else 0


def keep_up(watcher: object) -> None:
    """As `start`, but nearly free if nothing was imported or replaced since."""
    if len(sys.modules) != _modules_seen or watcher not in _watchers:
        return start(watcher)
    for holder, name, wrapper in tuple(_in_place.values()):
        if getattr(holder, name, None) is not wrapper:  # A test's patch has begun or ended.
            return start(watcher)
    return None


def stop(watcher: object) -> None:
    _watchers.discard(watcher)
    TABLE.forget(watcher)


def handler_run(handler: str, uid: object) -> Hashable:
    """The runs of one kopf handler on one object. `handler` is as kopf prints it."""
    return "kopf", handler, uid


def adjust_kopf_handlers(adjust: Callable[[Any], Any]) -> bool:
    """Have kopf run `adjust(handler)` in place of each handler. False if this kopf has no seam."""
    global _adjust_handler
    invoke = getattr(sys.modules.get(_KOPF.module), _KOPF.method, None)
    if not inspect.isfunction(invoke) or "handler" not in inspect.signature(invoke).parameters:
        return False
    with _lock:
        _adjust_handler = adjust
        _wrap(_KOPF)
    return True


def _wrap(seam: Seam) -> bool:
    """False if it has to be tried again: its module is half imported, or a mock stands in."""
    if (module := sys.modules.get(seam.module)) is None:
        return True
    # The class, never an instance: ObjectRef copies those, and a copy would call the original.
    holder = getattr(module, seam.class_name, None) if seam.class_name else module
    method = getattr(holder, seam.method, None)
    # With `autospec`, a mock is a function too.
    if not inspect.isfunction(method) or hasattr(method, "assert_called_with"):
        return False
    if inspect.unwrap(method, stop=_wrappers.__contains__) not in _wrappers:
        method = functools.wraps(method)(seam.wrap(method, _look))
        _wrappers.add(method)
        setattr(holder, seam.method, method)
    _in_place[seam] = holder, seam.method, method
    return True


def _look(describe: Callable[[], SeenRequest]) -> None:
    if _watchers:
        try:
            _saw(describe())
        except Exception:  # Never the request's problem. At worst, a retry goes unseen.
            return


def _saw(request: SeenRequest) -> None:
    method, url, query, body, code, headers, _ = request
    if not (200 <= code < 300 or code == 404 or (code == 409 and method in _WRITES)):
        return
    url, _, in_url = url.partition("?")
    if (address := refusals.address_in(url)) is None:
        return
    parameters = dict(query or ()) | dict(parse_qsl(in_url) if in_url else ())
    is_create = method == "POST" and not address.name
    if is_create:
        metadata = _json(body).get("metadata") or {}
        address = address._replace(name=metadata.get("name") or metadata.get("generateName", ""))
    if method in _WRITES and code < 300 and _is_dry_run(request, parameters):
        return
    if not address.name or address.plural == "watch":
        _saw_collection(request, address, parameters)
    elif code == 409:
        TABLE.refused(address, headers, is_create=is_create)
    elif code == 404:
        _saw_404(request, address)
    elif method == "DELETE" and not address.subresource:
        TABLE.gone(address, deleted=True)
    else:
        TABLE.requested(address, wrote=method in _WRITES)


def _is_dry_run(request: SeenRequest, parameters: dict[str, Any]) -> bool:
    in_body = request.method == "DELETE" and _json(request.body).get("dryRun")
    return bool(parameters.get("dryRun") or in_body)


def _saw_404(request: SeenRequest, address: Address) -> None:
    if request.method == "POST":  # It is the namespace that is missing.
        return
    # A path that is not served gets plain text, and a proxy with no server behind it a web page.
    if request.headers and request.headers.get("Content-Type", "").startswith("application/"):
        TABLE.gone(address, deleted=False)
    elif request.method not in _WRITES:
        TABLE.requested(address, wrote=False)


def _saw_collection(request: SeenRequest, address: Address, parameters: dict[str, Any]) -> None:
    is_watch = str(parameters.get("watch") or "0").lower() not in ("0", "false")
    if address.plural == "watch":  # The older form, as in /api/v1/watch/namespaces/x/pods.
        url = "/".join(request.url.partition("?")[0].split("/watch/", 1))
        address, is_watch = refusals.address_in(url) or address, True
    selected, is_whole = lists.selection(address, parameters)
    is_list = request.method == "GET" and not is_watch
    if parameters.get("continue"):  # A later page belongs to the same list.
        return
    if is_list and selected.name:  # That is a way to read one object.
        if request.code == 404 and is_whole:
            _saw_404(request, selected)
        TABLE.requested(selected, wrote=False)
        if not selected.namespace:  # It may have been in any.
            lists.note_list(selected)
    elif request.code >= 300:
        return
    elif is_list:
        lists.note_list(selected)
    elif request.method == "GET":
        lists.note_watch(selected, request.stream)
    elif request.method == "DELETE" and is_whole and not parameters.get("limit"):
        lists.note_emptied(selected)


def _json(body: Any) -> dict[str, Any]:
    body = json.loads(body) if body and isinstance(body, str | bytes) else body
    return body if isinstance(body, dict) else {}


def _watched_handlers(invoke_handler: Method, _: Look) -> Method:
    async def watched(*args: Any, **kwargs: Any) -> Any:
        if _adjust_handler is not None:
            kwargs["handler"] = _adjust_handler(kwargs["handler"])
        running = RUNNING_HANDLER.set(getattr(kwargs.get("handler"), "id", None))
        try:
            result = await invoke_handler(*args, **kwargs)
        finally:
            RUNNING_HANDLER.reset(running)
        with suppress(Exception):  # Never the handler's problem.
            _saw_handler_succeed(kwargs["handler"], kwargs["cause"])
        return result

    return watched


def _saw_handler_succeed(handler: object, cause: object) -> None:
    # One of on.event retries nothing, but prints as a change handler of the same name does.
    if type(handler).__name__ != "WatchingHandler":
        body = getattr(cause, "body", {})  # An activity has none.
        TABLE.succeeded(handler_run(str(handler), body.get("metadata", {}).get("uid")))


_KOPF = Seam(KOPF_SEAM[0], "", KOPF_SEAM[1], _watched_handlers)
