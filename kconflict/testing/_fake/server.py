"""The fake API server: which request does what to the store."""

import json
import re
import threading
from collections.abc import Callable
from typing import Any

from kconflict._address import Address
from kconflict._json.encode import Json
from kconflict.testing import _statuses
from kconflict.testing._fake import resources, scale
from kconflict.testing._fake.selectors import selector
from kconflict.testing._fake.store import FakeStore
from kconflict.testing._http import HttpRequest, HttpResponse
from kconflict.testing._kinds import address_in
from kconflict.testing._patches import apply_patch, merge
from kconflict.testing._rival import Rival
from kconflict.testing._server import ApiServer

_VERSION = {"major": "1", "minor": "34", "gitVersion": "v1.34.0"}
_DISCOVERY = re.compile(r"/api/([^/]+)/?|/apis/([^/]+/[^/]+)/?")


class FakeApiServer(ApiServer):
    """An in-memory Kubernetes API server on loopback, for the length of a `with` block.

    It serves create, get, list, replace, patch and delete for any resource, with the real rules
    for resourceVersion, uid, finalizers, `/status` and `/scale`. What it does not model gets a 501.

    Raises:
        RuntimeError: `url`, `kubeconfig` or `api_client()` is used outside the block.
    """

    _serves_any_kind = True

    def __init__(self) -> None:
        super().__init__()
        self._store = FakeStore()
        self._lock = threading.Lock()

    def _send(self, request: HttpRequest) -> HttpResponse:
        try:
            with self._lock:
                answer = _serve(self._store, request)
        except _statuses.StatusError as failure:
            return failure.response()
        except (AttributeError, KeyError, TypeError):
            return _statuses.bad_request("the object has the wrong shape").response()
        return HttpResponse.of(201 if request.method == "POST" else 200, answer)

    def _touch(self, rival: Rival, at: Address, item: Json) -> None:
        with self._lock:
            self._store.touch(at)

    def _checkpoint(self) -> Callable[[], None]:
        with self._lock:
            saved = self._store.objects.copy()

        def restore() -> None:
            with self._lock:
                self._store.restore(saved)

        return restore

    def _contents_of(self, namespace: str) -> list[Address]:
        with self._lock:
            return self._store.contents_of(namespace)


def _serve(store: FakeStore, request: HttpRequest) -> Json:
    if request.path.rstrip("/") == "/version":  # kr8s asks before anything else.
        return _VERSION
    if request.method == "GET" and (match := _DISCOVERY.fullmatch(request.path)):
        return resources.discovery(store.objects, match[1] or match[2])
    at = address_in(request.path)
    if at is None:
        raise _statuses.not_modelled("the list of API groups, or another path without a resource")
    body = _decode(request)
    has_options = request.method == "DELETE" and isinstance(body, dict)
    options = request.query | (body if has_options else {})
    _refuse_unmodelled(options)
    if at.subresource:
        _check_subresource(store, request, at)
    if at.subresource == "scale":
        return _serve_scale(store, request, at._replace(subresource=""), body)
    target = "an object" if at.name else "a collection"
    match request.method, target:
        case "GET", "a collection":
            return store.collection(at, selector(request.query))
        case "POST", "a collection":
            return store.create(at, body)
        case "GET", "an object":
            return store.get(at)
        case "PUT", "an object":
            return store.replace(at, body)
        case "PATCH", "an object":
            content_type = request.headers.get_content_type()
            return store.update(at, apply_patch(at, store.get(at), content_type, body))
        case "DELETE", "an object":
            return store.delete(at, options)
    raise _statuses.not_modelled(f"{request.method} on {target}")


def _serve_scale(store: FakeStore, request: HttpRequest, at: Address, body: Any) -> Json:
    item, paths = store.get(at), (resources.subresources(store.objects, at) or {})["scale"]
    if request.method == "PATCH":
        current = scale.view(at, item, paths, strict=False)
        body = apply_patch(at, current, request.headers.get_content_type(), body)
    if request.method != "GET":
        item = store.update(at, merge(item, scale.as_merge_patch(body, paths)))
    return scale.view(at, item, paths)


def _check_subresource(store: FakeStore, request: HttpRequest, at: Address) -> None:
    if at.subresource not in ("status", "scale") or request.method not in ("GET", "PUT", "PATCH"):
        raise _statuses.not_modelled(f"{request.method} on the /{at.subresource} subresource")
    declared = resources.subresources(store.objects, at)
    if declared is None and at.subresource == "scale":
        raise _statuses.not_modelled("/scale of a custom resource whose CRD was not created")
    if declared is not None and at.subresource not in declared:
        raise _statuses.no_such_path() if at.kind else _statuses.not_found(at)


def _decode(request: HttpRequest) -> Any:
    if request.headers.get_content_type().startswith("application/apply-patch"):
        raise _statuses.not_modelled("server-side apply")
    try:
        return json.loads(request.body) if request.body else None
    except ValueError:
        raise _statuses.bad_request("the request body is not JSON") from None


def _refuse_unmodelled(options: Json) -> None:
    if options.get("watch", "").lower() in ("true", "1"):
        raise _statuses.not_modelled("watch")
    if options.get("dryRun"):
        raise _statuses.not_modelled("dry runs")
    if options.get("propagationPolicy") in ("Foreground", "Orphan"):
        raise _statuses.not_modelled("the garbage collector")
