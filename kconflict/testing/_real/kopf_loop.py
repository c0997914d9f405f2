"""The event loop of `run_kopf`, which can tell what kopf still has to do."""

import asyncio
import functools
import json
import weakref
from collections.abc import Callable, Collection
from contextlib import ExitStack
from email.message import Message
from typing import Any
from urllib.parse import urlencode

from kopf._cogs.aiokits import aiotime
from kopf._cogs.clients import events, scanning
from kopf._core.actions.execution import handler_var
from kopf._core.reactor import queueing

from kconflict._address import Address, qualified
from kconflict.testing._activity import Activity, is_routine
from kconflict.testing._client_config import replace
from kconflict.testing._http import HttpRequest, Send
from kconflict.testing._kinds import BY_API_VERSION

BACKOFF = 0.1  # The delay that `run_kopf` gives to a retry.
_TURNS = 20  # More turns of the loop than kopf takes to hand work from one task to another.
_EVENT_COMES_WITHIN = 1  # It never comes if the watch's selector leaves its object out.
_METADATA_ONLY = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"

Versions = dict[tuple[str | None, str], str | None]  # By namespace and name. None is for deleted.


class KopfLoop(asyncio.SelectorEventLoop):
    """Keeps track of kopf's watches and sleeps, and of the tasks and callbacks of the handlers."""

    def __init__(self, activity: Activity, send: Send, kinds: dict[str, object]) -> None:
        super().__init__()
        self._activity, self._send, self._kinds = activity, send, kinds
        self.watches: dict[str, HttpRequest] = {}  # kopf's latest for each path.
        self._deleted: dict[Address, float] = {}  # When each object was deleted.
        self._taken: dict[str, Versions] = {}  # For each watch, what kopf has begun to process.
        self._working: set[object] = set()  # The tasks that process an event.
        self._sleeping: dict[object, float] = {}  # When each task in a sleep of kopf's wakes up.
        self._own_tasks = weakref.WeakSet[asyncio.Task[Any]]()
        self._own_callbacks = weakref.WeakSet[asyncio.TimerHandle]()

    def create_task(self, coro: Any, **options: Any) -> asyncio.Task[Any]:
        task = super().create_task(coro, **options)
        is_timer_or_daemon = getattr(coro, "__qualname__", "") == "_runner"
        if is_timer_or_daemon or handler_var.get(None):
            self._own_tasks.add(task)
        return task

    def call_at(self, *args: Any, **options: Any) -> asyncio.TimerHandle:  # type: ignore[override]
        handle = super().call_at(*args, **options)
        if handler_var.get(None):
            self._own_callbacks.add(handle)
        return handle

    @property
    def has_one_job(self) -> bool:
        return len(self._working) == 1 and not self._own_tasks

    def note_request(self, request: HttpRequest) -> None:
        """Take note of a request, from anyone, that the server has carried out."""
        if request.is_watch and request.is_kopfs:
            self.watches[request.path] = request
        elif request.method == "DELETE" and (at := Address.parse(request.path)):
            self._deleted[at] = self.time()

    def follow_kopf(self, undo: ExitStack) -> None:
        """Wrap four functions of kopf's until `undo` closes. Other loops' calls pass through."""

        def wrap(module: Any, name: str, wrapper: Callable[..., Any]) -> None:
            def choose(*args: Any, **options: Any) -> Any:
                is_ours = asyncio.get_running_loop() is self
                return (functools.partial(wrapper, plain) if is_ours else plain)(*args, **options)

            plain = getattr(module, name)
            replace(undo, module, name, choose)

        wrap(queueing, "watcher", self._watch)
        wrap(events, "post_event", functools.partial(_noting_task, self._own_tasks))
        wrap(aiotime, "sleep", self._sleep)
        wrap(scanning, "_read_version", self._discover)

    def background(self, seconds: float) -> dict[object, object] | None:
        """Return the name of each task and callback of the handlers. Call it in another thread.

        Return None if kopf has an event to process, or anything that is due within `seconds`.
        """

        def look() -> Any:
            return asyncio.run_coroutine_threadsafe(self._look(seconds), self).result(1)

        try:
            first = look()
            if first and all(self._is_current(*one) for one in first[0].items()):
                return first[1] if look() == first else None
        except (TimeoutError, RuntimeError):  # A handler blocks the loop, or it has closed.
            pass
        return None

    async def _look(self, seconds: float) -> tuple[dict[str, Versions], dict[Any, str]] | None:
        for _ in range(_TURNS):
            await asyncio.sleep(0)
        now, asleep = self.time(), self._sleeping
        if self._working - asleep.keys() or any(due < now + seconds for due in asleep.values()):
            return None
        own: dict[Any, str] = {
            task: getattr(task.get_coro(), "__qualname__", "")
            for task in self._own_tasks
            if not (task.done() or task in asleep)
        }
        for handle in self._own_callbacks:
            if now < handle.when() < now + seconds and not handle.cancelled():
                own[handle] = "a callback"
        return {path: versions.copy() for path, versions in self._taken.items()}, own

    def _is_current(self, path: str, taken: Versions) -> bool:
        """Tell whether kopf has taken up the last event of each object that a watch covers."""
        watch, of = self.watches.get(path), Address.parse(path)
        # A list cannot show an object that has come and gone while its events are on their way.
        if not (watch and of) or any(
            (at.namespace, at.name) not in taken
            for at, when in self._deleted.copy().items()
            if at.resource == of.resource and of.namespace in (None, at.namespace)
            if self.time() < when + _EVENT_COMES_WITHIN
        ):
            return False
        selectors = {key: value for key, value in watch.query.items() if key.endswith("Selector")}
        headers = Message()
        headers["Accept"] = _METADATA_ONLY
        answer = self._send(HttpRequest("GET", f"{path}?{urlencode(selectors)}", headers))
        items = json.loads(answer.read()).get("items") or () if answer.code == 200 else ()
        return dict(map(_version, items)) == {key: one for key, one in taken.items() if one}

    async def _watch(self, watcher: Any, *, processor: Any, **options: Any) -> None:
        async def process(*, raw_event: Any, **more: Any) -> Any:
            key, version = _version(raw_event["object"])
            taken[key] = None if raw_event["type"] == "DELETED" else version
            return await _noting_task(self._working, processor, raw_event=raw_event, **more)

        resource = options["resource"]
        if is_routine(qualified(resource.plural, resource.group)):
            return await watcher(processor=processor, **options)  # type: ignore[no-any-return]
        path = resource.get_url(namespace=options["namespace"])
        taken = self._taken[path] = {}
        try:
            await watcher(processor=process, **options)
        finally:
            self._taken.pop(path, None)

    async def _discover(self, read: Any, *, url: str, **options: Any) -> object:
        """Ask only once for the built-in kinds, which would be half the work of each start."""
        found = self._kinds.get(url) or await read(url=url, **options)
        if url.split("/", 2)[-1] in BY_API_VERSION:
            self._kinds[url] = found
        return found

    async def _sleep(self, sleep: Any, delays: Any, **options: Any) -> Any:
        given = delays if isinstance(delays, Collection) else [delays]
        delay = min((one for one in given if one is not None), default=0)
        self._sleeping[task := asyncio.current_task()] = self.time() + delay
        try:
            if (unslept := await sleep(delays, **options)) is None and delay > BACKOFF:
                self._activity.long_sleeps += 1
            return unslept
        finally:
            del self._sleeping[task]


async def _noting_task(tasks: Any, function: Any, **options: Any) -> Any:
    """Call a function, and keep the current task in the set `tasks` meanwhile."""
    tasks.add(task := asyncio.current_task())
    try:
        return await function(**options)
    finally:
        tasks.discard(task)


def _version(item: Any) -> tuple[tuple[str | None, str], str | None]:
    metadata = item["metadata"]
    return (metadata.get("namespace"), metadata["name"]), metadata.get("resourceVersion")
