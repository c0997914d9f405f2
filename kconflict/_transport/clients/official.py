"""The generated `read_...` and `get_..._custom_object` methods, sync and async."""

import copy
import inspect
import json
from typing import Any, NoReturn
from urllib.parse import unquote

from kconflict._address import Address
from kconflict._json.encode import complaint
from kconflict._transport.clients.base import Handle, known
from kconflict._transport.clients.openapi import OpenApiAdapter, kind_of_model, package_of

_MAX_KNOWN_CALLS = 1000

_known_calls: dict[object, tuple[Address, str | None]] = {}


class _Intercepted(Exception):
    """Carries the path template, its values, and the model's name if the call gave one."""


class _Interceptor:
    """Takes the ApiClient's place, to learn where a read call would go without sending it."""

    def __init__(self, api_client: object) -> None:
        self._api_client = api_client

    def __getattr__(self, name: str) -> Any:
        return getattr(self._api_client, name)

    def param_serialize(self, *, resource_path: str, path_params: Any, **_: Any) -> NoReturn:
        raise _Intercepted(resource_path, path_params, None)

    def call_api(self, path: str, _method: str, values: Any, *_: Any, **options: Any) -> NoReturn:
        model = options.get("response_type") or options.get("response_types_map", {}).get(200)
        raise _Intercepted(path, values, model)


def adapt(api: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Handle | None:
    # The generated class, not a user's subclass: an override must not run for a probe.
    method = _generated(type(api), name) if name.startswith(("read_", "get_")) else None
    if method is None:
        return None
    package_of(api.api_client)
    raw = kwargs.get("async_req") or not kwargs.get("_preload_content", True)
    if raw or name.endswith(("_with_http_info", "_without_preload_content")):
        raise TypeError("It has to return the object itself, not a response.")

    adapter = OpenApiAdapter(api.api_client, kwargs)
    # A reconcile makes the same ref again and again, and the client's checks are slow.
    is_plain = all(type(value) is str for value in (*args, *kwargs.values()))
    key = (adapter.server, method, args, *kwargs.items()) if is_plain else None
    if (found := _known_calls.get(key)) is None:
        found = _address_and_model(method, name, api, args, kwargs)
        if len(_known_calls) >= _MAX_KNOWN_CALLS:
            _known_calls.clear()
        if key:
            _known_calls[key] = found
    address, model = found
    return Handle(adapter, adapter.decoder(model) if model else json.loads, known(address))


def _generated(api_class: type, name: str) -> Any:
    for cls in api_class.__mro__:
        is_generated = cls.__module__.startswith("kubernetes") and ".client.api." in cls.__module__
        if is_generated and name in vars(cls):
            return getattr(cls, name)
    return None


def _address_and_model(
    method: Any, name: str, api: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Address, str | None]:
    template, values, model = _probe(method, api, args, kwargs)
    if name.startswith("get_"):
        model = None
    elif model is None:
        returns = method.__annotations__["return"]
        model = getattr(returns, "__name__", returns)
    kind = model and kind_of_model(model)
    return _address_in(template, values, api.api_client.configuration.host, kind), model


def _address_in(template: str, values: dict[str, Any], server: str, kind: str | None) -> Address:
    """From an OpenAPI path such as `/api/v1/namespaces/{namespace}/pods/{name}/status`."""
    head, named, subresource = template.partition("/{name}")
    if not named:
        raise TypeError("That call does not read one object. Pass a read_... or get_... call.")
    steps = [values[s[1:-1]] if s.startswith("{") else unquote(s) for s in head.split("/")[1:]]
    group, version = ("", steps[1]) if steps[0] == "api" else steps[1:3]
    namespace = values["namespace"] if "{namespace}" in head else None
    name = values["name"]
    return Address(
        server, group, version, steps[-1], namespace, name, subresource[1:], kind
    ).checked()


def _probe(method: Any, api: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    probe = copy.copy(api)
    probe.api_client = _Interceptor(api.api_client)
    # The newer clients edit the headers that they are given.
    kwargs = {key: copy.copy(value) for key, value in kwargs.items()}
    try:
        call = method(probe, *args, **kwargs)
        if inspect.iscoroutine(call):
            call.send(None)
    except _Intercepted as intercepted:
        return intercepted.args
    except ValueError as error:  # What pydantic makes of a missing or mistyped argument.
        raise TypeError(f"Its arguments do not fit: {complaint(error)}") from None
    raise TypeError("This version of the client is not understood.")
