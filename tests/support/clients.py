"""Every supported client behind one face, so that one suite runs over all of them."""

import asyncio
import functools
import importlib
import importlib.util
import inspect
import json
import re
import threading
from collections.abc import Mapping

import pytest

import kconflict
from tests.support.helpers import api_client
from tests.support.objects import DEPLOYMENT, GIZMO, KINDS, NODE, WIDGET
from tests.support.private import OpenApiAdapter, answer_of


def _has(module):
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:
        return False


NAMES = [
    *(
        f"{package}:{style}"
        for package in ("kubernetes", "kubernetes.aio", "kubernetes_asyncio")
        for style in ("typed", "custom", "dynamic")
        if _has(f"{package}.{'dynamic' if style == 'dynamic' else 'client'}")
    ),
    "lightkube:sync",
    "lightkube:async",
    "lightkube:generic",
    "kr8s:sync",
    "kr8s:async",
    "pykube:sync",
]


@functools.cache
def _loop():
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def wait(value):
    """The result of a call, sync or async."""
    if not inspect.iscoroutine(value):
        return value
    return asyncio.run_coroutine_threadsafe(value, _loop()).result()


async def _awaited(awaitable):
    return await awaitable


def code_of(error):
    """The HTTP status in a client's error. lightkube 0.x has httpx's if the body is no Status."""
    answer = answer_of(error)
    return answer.code if answer else getattr(getattr(error, "response", None), "status_code", None)


def snake(name):
    return re.sub(r"(?<!^)([A-Z])", r"_\1", name).lower()


def dig(obj, path):
    obj = obj.raw if hasattr(type(obj), "raw") else obj
    obj = obj.obj if hasattr(type(obj), "set_obj") else obj
    for key in filter(None, path.split(".")):
        obj = obj.get(key) if isinstance(obj, dict) else getattr(obj, _attribute(obj, key))
    return obj


def put(obj, path, value):
    parent, _, key = path.rpartition(".")
    obj = dig(obj, parent)
    if isinstance(obj, dict):
        obj[key] = value
    else:
        setattr(obj, _attribute(obj, key), value)


def _attribute(model, key):
    return key if hasattr(model, key) else snake(key)


def scale_up(obj):
    put(obj, "spec.replicas", dig(obj, "spec.replicas") + 1)


def after(rival, mutate=scale_up, times=1):
    """A mutate in whose first runs a rival gets in between the read and the write."""
    left = iter(range(times))

    def racing(obj):
        if next(left, None) is not None:
            rival()
        return mutate(obj)

    return racing


def raises_http(code, client):
    """The client's own error for an HTTP status."""
    package = client.package.partition(".")[0]
    if package == "lightkube":
        package = ("lightkube", "httpx")
    return pytest.raises(
        check=lambda error: code_of(error) == code and type(error).__module__.startswith(package)
    )


class Blocking:
    """An ObjectRef or an AsyncObjectRef whose methods all block."""

    def __init__(self, ref):
        self.inner = ref

    def __getattr__(self, name):
        return lambda *args, **kwargs: wait(getattr(self.inner, name)(*args, **kwargs))


class Client:
    def __init__(self, name, kubeconfig, folder):
        self.package, self.style = name.split(":")
        self.is_async = self.style == "async" or self.package in (
            "kubernetes.aio",
            "kubernetes_asyncio",
        )
        self.is_custom = self.style in ("custom", "generic")
        self.kind = WIDGET if self.is_custom else DEPLOYMENT
        self.cluster_kind = GIZMO if self.is_custom else NODE
        self._kubeconfig = kubeconfig
        self._cache = str(folder / "discovery.json")
        self.api = wait(self._connect_async()) if self.is_async else self._connect()

    def ref(self, thing, subresource=""):
        if self.package == "pykube":  # It has no read call.
            return self.of(
                self.model({**thing.kind.manifest(thing.name, namespace=thing.namespace)})
            )
        return Blocking(self._ref_class(self.read_call(thing, subresource)))

    def of(self, item):
        carries_client = self.package in ("kr8s", "pykube") and not isinstance(item, Mapping)
        client = self._dynamic if self.style == "dynamic" else self.api
        return Blocking(self._ref_class.of(item, *([] if carries_client else [client])))

    def model(self, manifest):
        """`manifest` as this client's users would have it."""
        name = manifest["kind"]
        if self.style == "typed":
            return OpenApiAdapter(self.api).decoder(f"V1{name}")(json.dumps(manifest).encode())
        if self.package == "lightkube":
            kind = next(kind for kind in KINDS if kind.kind == name)
            return self._lightkube_resource(kind).from_dict(manifest)
        if self.package == "kr8s":
            objects = self._module("asyncio.objects" if self.is_async else "objects")
            return getattr(objects, name)(manifest, api=self.api)
        if self.package == "pykube":
            return getattr(self._module("objects"), name)(self.api, manifest)
        return manifest

    @property
    def _ref_class(self):
        return kconflict.AsyncObjectRef if self.is_async else kconflict.ObjectRef

    def read_call(self, thing, subresource=""):
        kind, name, namespace = thing.kind, thing.name, thing.namespace
        scoped = {"namespace": namespace} if namespace else {}
        suffix = f"_{subresource}" if subresource else ""
        if self.style == "typed":
            group = "AppsV1Api" if kind.group == "apps" else "CoreV1Api"
            api = getattr(self._module("client"), group)(self.api)
            method = f"read_{'namespaced_' if namespace else ''}{snake(kind.kind)}{suffix}"
            return functools.partial(getattr(api, method), name, **scoped)
        if self.style == "custom":
            api = self._module("client").CustomObjectsApi(self.api)
            method = f"get_{'namespaced' if namespace else 'cluster'}_custom_object{suffix}"
            where = {"plural": kind.plural, "name": name, **scoped}
            return functools.partial(getattr(api, method), kind.group, "v1", **where)
        if self.style == "dynamic":
            resource = wait(
                self._dynamic.resources.get(api_version=kind.api_version, kind=kind.kind)
            )
            resource = resource.subresources[subresource] if subresource else resource
            return functools.partial(resource.get, name=name, **scoped)
        if self.package == "pykube":
            objects = getattr(self._module("objects"), kind.kind).objects(self.api, namespace)
            return functools.partial(objects.get_by_name, name)
        if self.package == "lightkube":
            resource = self._lightkube_resource(kind)
            resource = getattr(resource, subresource.title()) if subresource else resource
            return functools.partial(self.api.get, resource, name, **scoped)
        objects = self._module("asyncio.objects" if self.is_async else "objects")
        return functools.partial(getattr(objects, kind.kind).get, name, api=self.api, **scoped)

    def call(self, function, *args):
        """Call one of the client's own methods."""
        return wait(_awaited(function(*args))) if self.is_async else function(*args)

    def close(self):
        if self.package != "kr8s" and hasattr(self.api, "close"):
            wait(self.api.close())

    def _module(self, name):
        return importlib.import_module(f"{self.package}.{name}")

    def _lightkube_resource(self, kind):
        if kind.group != "example.com":
            return getattr(self._module(f"resources.{kind.group or 'core'}_v1"), kind.kind)
        create = f"create_{'namespaced' if kind.namespaced else 'global'}_resource"
        return getattr(self._module("generic_resource"), create)(
            kind.group, "v1", kind.kind, kind.plural
        )

    @functools.cached_property
    def _dynamic(self):
        dynamic = self._module("dynamic").DynamicClient(self.api, cache_file=self._cache)
        return wait(_awaited(dynamic)) if self.is_async else dynamic

    def _connect(self):
        package = importlib.import_module(self.package)
        if self.package == "lightkube":
            cls = package.AsyncClient if self.is_async else package.Client
            return cls(package.KubeConfig.from_file(self._kubeconfig))
        if self.package == "kr8s":
            return package.api(kubeconfig=self._kubeconfig)
        if self.package == "pykube":
            return package.HTTPClient(package.KubeConfig.from_file(self._kubeconfig))
        return api_client(self._kubeconfig)

    async def _connect_async(self):
        if self.package == "lightkube":
            return self._connect()
        if self.package == "kr8s":
            return await self._module("asyncio").api(kubeconfig=self._kubeconfig)
        configuration = self._module("client").Configuration()
        await self._module("config").load_kube_config(
            self._kubeconfig, client_configuration=configuration
        )
        return self._module("client").ApiClient(configuration)
