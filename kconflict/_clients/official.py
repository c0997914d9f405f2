"""The official clients: kubernetes, kubernetes.aio and kubernetes_asyncio.

They are generated from one OpenAPI template, so one module serves all three, with their typed
calls, their calls for custom objects, and their dynamic clients.
"""

import copy
import functools
import importlib
import importlib.resources
import inspect
import json
import re
from collections.abc import Hashable, Iterator, Mapping
from http.client import responses
from types import SimpleNamespace
from typing import Any, NoReturn
from urllib.parse import unquote

from kconflict import _stack
from kconflict._address import Address
from kconflict._clients import base, resends
from kconflict._clients.base import Adapter, BoundClient, Decode, ErrorAnswer, Reply, Request
from kconflict._clients.seams import Method, Seam, SeenRequest, watching, watching_async
from kconflict._concurrency import BoundedMap

_PACKAGES = ("kubernetes", "kubernetes_asyncio")
# Matches the "CoreV1" of CoreV1Event.
_BEFORE_KIND = re.compile(r"^\w*?V\d+(?:(?:alpha|beta)\d+)?")
_REQUEST = ("RESTClientObject", "request")
_RAW = {"_preload_content": False, "_return_http_data_only": True}
# A minimal ApiClient, which is enough for a read call to work out its path.
_NO_CLIENT = SimpleNamespace(
    configuration=SimpleNamespace(host=""),
    client_side_validation=False,
    select_header_accept=lambda accepts: "",
)

# The address and the model of each read call so far. A reconcile makes the same ref again and
# again, and the client's argument checks are slow.
_known_calls = BoundedMap[Hashable, tuple[Address, str | None]](1000)


def _seen(answer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> SeenRequest:
    """Describe a call of `RESTClientObject.request`.

    `answer` is a response or an ApiException. A 409 can be either, depending on the release.
    """
    method = args[1] if len(args) > 1 else kwargs["method"]
    url = args[2] if len(args) > 2 else kwargs["url"]
    query, body = kwargs.get("query_params"), kwargs.get("body")
    headers = getattr(answer, "headers", None)
    # Find the raw response. The newer generation always wraps it, and the older one only once it
    # has read it to the end.
    stream = None if kwargs.get("_preload_content") else getattr(answer, "response", answer)
    resent = answer.status == 409 and _was_resent(answer)
    return SeenRequest(method.upper(), url, query, body, answer.status, headers, stream, resent)


def _watching_async(request: Method) -> Method:
    return watching_async(_seen, resends.tracing_writes(request))


def _was_resent(answer: Any) -> bool:
    """Return whether the client's response or exception answers a write that was sent twice.

    The exception keeps no response of urllib3, but the frame that raised it still does.
    """
    response = answer
    if isinstance(answer, Exception):
        variables = _stack.variables_at_raise(answer)
        response = variables.get("http_resp") or variables.get("r")  # By the client's generation.
    older = getattr(response, "urllib3_response", response)
    raw: Any = getattr(response, "response", None) or older
    headers = getattr(answer, "headers", None)
    return resends.is_known(headers) or (resends.by_urllib3(raw) and raw.headers is headers)


class Official(base.ClientLibrary):
    """Support for the errors, objects and requests of the official clients."""

    packages = _PACKAGES
    client_name = "an ApiClient of kubernetes or kubernetes_asyncio"
    read_examples = (
        'apps.read_namespaced_deployment, "web", "default"',
        'custom.get_namespaced_custom_object, "example.com", "v1", "default", "widgets", "web"',
        'dynamic_resource.get, name="web", namespace="default"',
    )
    seams = (
        Seam("kubernetes.client.rest", *_REQUEST, functools.partial(watching, _seen)),
        Seam("kubernetes.aio.client.rest", *_REQUEST, _watching_async, sees_resends=True),
        Seam("kubernetes_asyncio.client.rest", *_REQUEST, _watching_async, sees_resends=True),
    )

    def answer_in(self, error: Any) -> ErrorAnswer | None:
        if not self.is_a(error, "ApiException"):
            return None
        return ErrorAnswer.of(error.status, error.body, error.reason)

    def body_of_409(self, error: Any) -> str | None:
        is_own = type(error).__module__ == "kubernetes.client.exceptions"
        is_409 = is_own and getattr(error, "status", None) == 409
        return error.body if is_409 and isinstance(error.body, str) else None

    def was_resent(self, error: Any) -> bool:
        return _was_resent(error)

    def errors_collected_in(self, error: Any) -> list[BaseException]:
        """Return the errors that `create_from_yaml` or `create_from_dict` has collected."""
        return list(error.api_exceptions) if self.is_a(error, "FailToCreateError") else []

    def contents_of(self, item: Any) -> Mapping[str, Any] | None:
        is_dynamic = self.is_a(item, "ResourceInstance", "ResourceField")
        return item.to_dict() if is_dynamic else None

    def type_of(self, item: Any) -> tuple[str, str] | None:
        model = _model_of(item)
        if model is None or not {"api_version", "kind"} <= model.attribute_map.keys():
            return None
        # Prefer the object's own apiVersion and kind, as a model may be reused for a custom
        # resource of the same shape.
        if (item.api_version and item.kind) or (address := _address_of_model(model)) is None:
            return None
        if (item.kind or address.kind) != address.kind:
            return None
        return item.api_version or address.api_version, _kind_of_model(model.__name__)

    def decoder(self, item: Any, client: Any, adapter: Adapter) -> Decode | None:
        if (model := _model_of(item)) is None:
            return json.loads
        return adapter.decoder(model.__name__) if isinstance(adapter, OpenApiAdapter) else None

    def adapter_for(self, client: Any) -> Adapter | None:
        if self.is_a(client, "DynamicClient"):
            return DynamicAdapter(client.client)
        return OpenApiAdapter(client) if self.is_a(client, "ApiClient") else None

    def bind_read(
        self, owner: Any, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> BoundClient | None:
        # A dynamic client's `resource.get` is a partial of `DynamicClient.get`.
        if method == "get" and self.is_a(owner, "DynamicClient"):
            return _bind_dynamic(owner, *args, **kwargs)
        return _bind_generated(owner, method, args, kwargs)


def _package_of(api_client: object) -> str:
    """Return the client's package: `kubernetes`, `kubernetes.aio` or `kubernetes_asyncio`."""
    for cls in reversed(type(api_client).__mro__):
        if cls.__name__ == "ApiClient" and cls.__module__.partition(".")[0] in _PACKAGES:
            return cls.__module__.partition(".client")[0]
    raise TypeError("It has no real ApiClient behind it.")


def _model_of(item: object) -> Any:
    """Return the generated model class that `item` is an instance of, or None."""
    return next((cls for cls in type(item).__mro__ if ".client.models." in cls.__module__), None)


@functools.cache
def _address_of_model(model: type) -> Address | None:
    """Return the address in the client's own read call for `model`, or None if it has none."""
    kind = _kind_of_model(model.__name__)
    readers = {f"read{kind}".lower(), f"readnamespaced{kind}".lower()}
    for api_class in _apis_that_mention(model):
        for name, method in vars(api_class).items():
            if name.replace("_", "") in readers:
                args = ("name", "namespace") if "_namespaced_" in name else ("name",)
                address, returns = _address_and_model(method, name, api_class(_NO_CLIENT), args, {})
                if returns == model.__name__:
                    return address
    return None


def _apis_that_mention(model: type) -> Iterator[type]:
    """Yield the API classes whose source mentions `model`.

    Searching their text is quick, while importing every API of the newer client takes many seconds.
    """
    apis = importlib.import_module(model.__module__.partition(".models.")[0] + ".api")
    mention = re.compile(rf"{model.__name__}\b")
    for file in importlib.resources.files(apis).iterdir():
        if file.name.endswith("_api.py") and mention.search(file.read_text("utf-8")):
            module = importlib.import_module(f"{apis.__name__}.{file.name.removesuffix('.py')}")
            yield from (value for name, value in vars(module).items() if name.endswith("Api"))


def _kind_of_model(model: str) -> str:
    return _BEFORE_KIND.sub("", model)


class OpenApiAdapter(Adapter):
    """Sends through an ApiClient, which adds its host and credentials.

    A stand-in for its connection pool does the rest. There are two generations of ApiClient: the
    newer one (kubernetes 37) has `param_serialize`.
    """

    def __init__(self, api_client: Any, options: dict[str, Any] | None = None) -> None:
        self._client = api_client
        self._package = _package_of(api_client)
        self._newer = hasattr(api_client, "param_serialize")
        self.is_async = self._package != "kubernetes"

        # Apply the read call's headers and credentials to the writes too.
        options = options or {}
        self._headers = dict(options.get("_headers") or options.get("header_params") or {})
        self._auth = {key: options[key] for key in ("_request_auth",) if options.get(key)}
        self._timeout = options.get("_request_timeout")

    @property
    def own_timeout(self) -> float | None:
        return base.seconds_in(self._timeout)

    @property
    def server(self) -> str:
        return self._client.configuration.host  # type: ignore[no-any-return]

    @property
    def identity(self) -> object:
        return id(self._client), self._headers, self._auth

    async def send(self, request: Request) -> Reply:
        return await self._send_async(request) if self.is_async else self._send(request)

    def decoder(self, model: str) -> Decode:
        deserialize = self._client.deserialize
        if self._newer:
            return lambda content: deserialize(content.decode(), model, "application/json")
        return lambda content: deserialize(SimpleNamespace(data=content), model)

    def error(self, request: Request, reply: Reply) -> Exception:
        api_exception = importlib.import_module(f"{self._package}.client.exceptions").ApiException
        response = SimpleNamespace(
            status=reply.status,
            reason=responses.get(reply.status, ""),
            headers=reply.headers,
            getheaders=lambda: reply.headers,
            data=reply.content.decode(errors="replace"),
        )
        if not self._newer:
            return api_exception(http_resp=response)  # type: ignore[no-any-return]
        try:
            raise api_exception.from_response(http_resp=response, body=response.data, data=None)
        except api_exception as error:  # `from_response` picks a subclass and raises it.
            return error.with_traceback(None)  # type: ignore[no-any-return]

    def _arguments(self, request: Request) -> dict[str, Any]:
        return {
            "resource_path": request.path + request.query_string,
            "method": request.method,
            "header_params": request.over(self._headers),
            "auth_settings": ["BearerToken"],
            **self._auth,
        }

    def _with_pool(self, pool: object, request: Request) -> Any:
        """Return a copy of the ApiClient that sends `request` through `pool`."""
        client, rest = self._client, self._client.rest_client
        # Turn off the client's own retries, which would resend a write or sleep past the deadline.
        changes: dict[str, object] = {"_effective_retry_options": None}
        if getattr(client.configuration, "client_go_retries", False):
            changes["configuration"] = base.stand_in(client.configuration, client_go_retries=False)
        return base.stand_in(
            client,
            rest_client=base.stand_in(rest, pool_manager=pool, **changes),
            default_headers=request.over(client.default_headers),
        )

    def _send(self, request: Request) -> Reply:
        from kconflict._clients.urllib3_pool import BoundedPool

        pool = BoundedPool(self._client.rest_client.pool_manager, request)
        client = self._with_pool(pool, request)
        try:
            if self._newer:
                client.call_api(*client.param_serialize(**self._arguments(request)))
            else:
                client.call_api(**self._arguments(request), **_RAW)
        except Exception as error:
            if not getattr(error, "status", None) or pool.response is None:
                raise  # No answer came. The older generation also raises for any answer but a 2xx.
        return Reply(pool.response.status, pool.response.headers, pool.response.data)

    async def _send_async(self, request: Request) -> Reply:
        from kconflict._clients.aiohttp_pool import SendOnce

        client, rest, arguments = self._client, self._client.rest_client, self._arguments(request)
        if not request.is_read:
            # The newer generation creates the session at its first request.
            if rest.pool_manager is None:
                rest.pool_manager = rest._create_pool_manager()
            client = self._with_pool(SendOnce(rest.pool_manager, request), request)
        if self._newer:
            serialised = client.param_serialize(**arguments)
            if inspect.isawaitable(serialised):
                serialised = await serialised
            wrapped = await client.call_api(*serialised, _request_timeout=request.timeout)
            response = wrapped.response
        else:
            response = await client.call_api(**arguments, **_RAW, _request_timeout=request.timeout)
        return Reply(response.status, response.headers, await response.read())


class DynamicAdapter(OpenApiAdapter):
    """Sends as `OpenApiAdapter` does, but raises the dynamic client's own exceptions."""

    def error(self, request: Request, reply: Reply) -> Exception:
        errors = importlib.import_module(f"{self._package}.dynamic.exceptions")
        return errors.api_exception(super().error(request, reply))  # type: ignore[no-any-return]


def _bind_dynamic(
    client: Any, resource: Any, name: Any = None, namespace: Any = None, **options: Any
) -> BoundClient:
    if resource.namespaced and not namespace:
        raise TypeError(f"{resource.kind} is namespaced, so it needs namespace=.")
    plural, _, subresource = resource.name.partition("/")
    adapter = DynamicAdapter(client.client, options)
    where = resource.group or "", resource.api_version, plural
    scope = namespace if resource.namespaced else None
    address = Address(adapter.server, *where, scope, name, subresource, resource.kind)
    return BoundClient(adapter, json.loads, base.known(address.checked()))


def _bind_generated(
    api: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> BoundClient | None:
    """Bind to a generated `read_...` or `get_..._custom_object` method. Return None for others."""
    # Take the method from the generated class, so that a user's override does not run in the probe.
    method = _generated(type(api), name) if name.startswith(("read_", "get_")) else None
    if method is None:
        return None
    _package_of(api.api_client)
    raw = kwargs.get("async_req") or not kwargs.get("_preload_content", True)
    if raw or name.endswith(("_with_http_info", "_without_preload_content")):
        raise TypeError("It has to return the object itself, not a response.")

    adapter = OpenApiAdapter(api.api_client, kwargs)
    is_plain = all(type(value) is str for value in (*args, *kwargs.values()))
    key = (adapter.server, method, args, *kwargs.items()) if is_plain else None
    if (found := _known_calls.get(key)) is None:
        found = _address_and_model(method, name, api, args, kwargs)
        if key:
            _known_calls.put(key, found)
    address, model = found
    decode = adapter.decoder(model) if model else json.loads
    return BoundClient(adapter, decode, base.known(address))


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
    kind = model and _kind_of_model(model)
    return _address_in(template, values, api.api_client.configuration.host, kind), model


def _address_in(template: str, values: dict[str, Any], server: str, kind: str | None) -> Address:
    """Build an address from a template such as `/api/v1/namespaces/{namespace}/pods/{name}`."""
    head, named, subresource = template.partition("/{name}")
    if not named:
        raise TypeError("That call does not read one object. Pass a read_... or get_... call.")
    steps = [values[s[1:-1]] if s.startswith("{") else unquote(s) for s in head.split("/")[1:]]
    group, version = ("", steps[1]) if steps[0] == "api" else steps[1:3]
    namespace = values["namespace"] if "{namespace}" in head else None
    plural, name = steps[-1], values["name"]
    return Address(server, group, version, plural, namespace, name, subresource[1:], kind).checked()


def _probe(method: Any, api: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run a read call up to its request. Return its path template, values and model name."""
    probe = copy.copy(api)
    probe.api_client = _Interceptor(api.api_client)
    # Copy the arguments, as the newer clients edit the headers that they are given.
    kwargs = {key: copy.copy(value) for key, value in kwargs.items()}
    try:
        call = method(probe, *args, **kwargs)
        if inspect.iscoroutine(call):
            call.send(None)
    except _Intercepted as intercepted:
        return intercepted.args
    except ValueError as error:  # pydantic raises this for a missing or mistyped argument.
        raise TypeError(f"Its arguments do not fit: {base.complaint(error)}") from None
    raise TypeError("This version of the client is not understood.")


class _Intercepted(Exception):
    """Raised to end a probe. It carries the path template, its values and the model's name."""


class _Interceptor:
    """Replaces the ApiClient in a probe, to learn where a read would go without sending it."""

    def __init__(self, api_client: object) -> None:
        self._api_client = api_client

    def __getattr__(self, name: str) -> Any:
        return getattr(self._api_client, name)

    def param_serialize(self, *, resource_path: str, path_params: Any, **_: Any) -> NoReturn:
        raise _Intercepted(resource_path, path_params, None)

    def call_api(self, path: str, _method: str, values: Any, *_: Any, **options: Any) -> NoReturn:
        model = options.get("response_type") or options.get("response_types_map", {}).get(200)
        raise _Intercepted(path, values, model)
