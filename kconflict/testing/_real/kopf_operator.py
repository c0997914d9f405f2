"""Run a kopf operator in a thread, for `run_kopf`."""

import asyncio
import dataclasses
import functools
import itertools
import logging
import os
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

try:
    import kopf
except ModuleNotFoundError as error:
    if error.name != "kopf":
        raise
    raise ModuleNotFoundError(
        'run_kopf needs kopf. Install the extra: pip install "kconflict[kopf]"', name="kopf"
    ) from None
from kopf import cli
from kopf._cogs.structs.credentials import Vault
from kopf._cogs.structs.references import Insights
from kopf._core.actions import execution
from kopf._core.reactor import running

from kconflict._address import qualified
from kconflict._kopf.handlers import handlers_in
from kconflict.testing._activity import POLL, Activity
from kconflict.testing._blame import describe_error
from kconflict.testing._check.bookkeeping import KOPF_FINALIZERS, noting_fields
from kconflict.testing._check.edits import MARK
from kconflict.testing._client_config import replace
from kconflict.testing._handlers import package_of_handler
from kconflict.testing._http import HttpRequest, Send
from kconflict.testing._real.kopf_imports import import_anew, package_of
from kconflict.testing._real.kopf_loop import BACKOFF, KopfLoop
from kconflict.testing._real.mocks import MockDropped

# A handler that asks for its own delay may be polling. It is hurried only this many times, so that
# the server can become quiet. A startup handler that fails this often has failed for good.
_QUICK_RETRIES = 5
_MOST_FAILURES = 20  # A handler that raises this often in a row is taken to be stuck.
_PATIENCE = 60  # The seconds that the operator has to start, and to stop.
_PATIENCE_IF_INTERRUPTED = 2


class Link(NamedTuple):
    """What an operator needs of its server."""

    url: str
    token: str
    ca: Path
    send: Send
    listeners: list[Callable[[HttpRequest], None]]  # Each is told of every request that succeeds.
    kinds: dict[str, object]  # What kopf has learnt about each built-in API version.


class KopfOperator:
    """One run of `kopf run`, which leaves the process as it found it."""

    def __init__(
        self, path: str | os.PathLike[str], args: tuple[str, ...], activity: Activity
    ) -> None:
        if not isinstance(path, str | os.PathLike) or not all(isinstance(a, str) for a in args):
            raise TypeError('run_kopf takes each argument as a string, as in "--namespace=a".')
        words = [os.fspath(path), *args]
        # kopf's own parser knows its options. What it rejects is reported when the operator starts.
        given = cli.run.make_context(
            "run", list(words), resilient_parsing=True, auto_envvar_prefix="KOPF_RUN"
        ).params
        files = [Path(one).absolute() for one in given.get("paths") or ()]
        if missing := next((file for file in files if not file.is_file()), None):
            raise FileNotFoundError(
                f'{missing} is no file. run_kopf takes a file, or "-m" and a module.'
            )
        self._modules: tuple[str, ...] = given.get("modules") or ()
        self._files = files
        self._name = f"The operator in {', '.join(map(str, [*files, *self._modules])) or words[0]}"
        has_scope = given.get("namespaces") or os.environ.get("KOPF_RUN_NAMESPACE")
        self._command = ["run", *([] if has_scope else ["-A"]), *words]
        self._activity = activity
        self._registry = kopf.OperatorRegistry()
        self._insights = Insights()  # kopf's notes on what it is going to watch.
        self._settings = kopf.OperatorSettings()
        # After a crash, kopf would kill the whole process.
        self._settings.process.ultimate_exiting_timeout = None
        self._hide_rivals_label()
        self._hurry_kopf()
        self._stop = asyncio.Event()
        self._error: BaseException | None = None  # What ended the operator, or its start.
        self._cleanup = ExitStack()

    @contextmanager
    def running(self, link: Link) -> Iterator[None]:
        # With a login in hand, kopf calls no login handler, which might name another cluster.
        # Without a CA, it would take 30 ms to load the system's, even for plain HTTP.
        login = kopf.ConnectionInfo(server=link.url, token=link.token, ca_path=str(link.ca))
        vault = Vault({"kconflict": login})
        thread = threading.Thread(
            target=self._run, args=[vault], name="kconflict-kopf", daemon=True
        )
        with self._cleanup as undo:
            _keep_logging(undo)
            self._mocks = import_anew(undo, self._files, self._modules, self._registry)
            undo.callback(kopf.set_default_registry, kopf.get_default_registry())
            self._wrap_handlers(undo)
            self._loop = KopfLoop(self._activity, link.send, link.kinds)
            self._loop.follow_kopf(undo)
            link.listeners.append(self._loop.note_request)
            undo.callback(link.listeners.remove, self._loop.note_request)
            with ExitStack() as starting:
                replace(starting, running, "run", functools.partial(self._serve, running.run))
                thread.start()
                undo.push(lambda kind, *_: self._end(thread, kind))
                self._wait_until_ready(thread)
            self._activity.operators.append(self._background)
            undo.callback(self._activity.operators.remove, self._background)
            yield
            ended_early = not thread.is_alive()
        if ended_early or self._error:
            raise RuntimeError(f"{self._name} stopped by itself.") from self._error

    def _run(self, vault: Vault) -> None:
        controls = cli.CLIControls(
            stop_flag=self._stop, vault=vault, registry=self._registry, settings=self._settings
        )
        try:
            # kopf's own runner for tests would take over sys.stdout, and cannot tell when it is up.
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                asyncio.set_event_loop(self._loop)
                controls.loop = runner.get_loop()
                cli.main(self._command, "kopf", standalone_mode=False, obj=controls)
        except BaseException as error:
            self._error = self._error or error

    def _serve(self, run: Any, **options: Any) -> None:
        """Stand in for `kopf.run`, which the command calls once the operator is imported."""
        if not (handlers := handlers_in(self._registry)):
            raise RuntimeError("It registers no handler.")
        self._mocks.refuse_if_dropped()
        # Those without a selector are for no object, such as a probe.
        self._activity.handlers.registered |= {h.id for h in handlers if hasattr(h, "selector")}
        run(insights=self._insights, **options)

    def _wait_until_ready(self, thread: threading.Thread) -> None:
        deadline = time.monotonic() + _PATIENCE
        while not self._is_watching():
            if isinstance(self._error, MockDropped):
                raise self._error
            if self._error or not thread.is_alive() or time.monotonic() > deadline:
                why = f": {type(self._error).__name__}." if self._error else ". See its log."
                raise RuntimeError(f"{self._name} did not start{why}") from self._error
            time.sleep(POLL)

    def _is_watching(self) -> bool:
        """Tell whether all of kopf's watches are open. Before that, it sees new objects late."""
        insights = self._insights
        if not (insights.ready_resources.is_set() and insights.ready_namespaces.is_set()):
            return False
        paths = [
            resource.get_url(namespace=namespace if resource.namespaced else None)
            for resource in insights.watched_resources.copy()
            for namespace in insights.namespaces.copy()
        ]
        if not self._settings.scanning.disabled:
            paths.append("/apis/apiextensions.k8s.io/v1/customresourcedefinitions")
            if None not in insights.namespaces:  # None stands for all of them.
                paths.append("/api/v1/namespaces")
        return all(path in self._loop.watches for path in paths)

    def _background(self, seconds: float) -> dict[object, object] | None:
        """Return `KopfLoop.background`, unless kopf has yet to watch a new CRD or namespace."""
        found = self._loop.background(seconds)
        return found if self._is_watching() else None

    def _hurry_kopf(self) -> None:
        """Cut the first delays after a failure of kopf's own request, whoever has set them."""
        settings: Any = self._settings
        queue = settings.queueing if hasattr(settings, "queueing") else settings.batching
        for section, name in ((queue, "error_delays"), (settings.networking, "error_backoffs")):
            given = getattr(section, name)
            # They may be one number, or endless.
            delays = list(itertools.islice(given, 1000)) if isinstance(given, Iterable) else [given]
            quick = [min(delay, BACKOFF) for delay in delays[:_QUICK_RETRIES]]
            setattr(section, name, quick + delays[_QUICK_RETRIES:])

    def _end(self, thread: threading.Thread, raised: type[BaseException] | None) -> None:
        """Stop the operator. Ctrl-C or a test's timeout does not wait for a handler that hangs."""
        with suppress(RuntimeError):  # The loop is closed if the operator has stopped by itself.
            self._loop.call_soon_threadsafe(self._stop.set)
        is_interrupted = raised is not None and not issubclass(raised, Exception)
        thread.join(_PATIENCE_IF_INTERRUPTED if is_interrupted else _PATIENCE)
        for key in [key for key in self._activity.stuck.copy() if key[0] is self]:
            del self._activity.stuck[key]
        if thread.is_alive() and not is_interrupted:
            raise RuntimeError(
                f"{self._name} did not stop within {_PATIENCE} s. Look for a "
                "handler that hangs, or a daemon that takes no notice of `stopped`."
            )

    def _wrap_handlers(self, undo: ExitStack) -> None:
        """Wrap the one function of kopf's that runs a handler and decides when it runs again."""
        execute = execution.execute_handler_once

        async def execute_in_a_test(**call: Any) -> execution.Outcome:
            if call["settings"] is not self._settings:
                return await execute(**call)  # It is another operator's.
            handler, cause, retries = call["handler"], call["cause"], call["state"].retries
            if hasattr(cause, "event"):
                key, inner = (handler.id, cause.body.metadata.uid), call["extra_context"]
                call["extra_context"] = functools.partial(self._noting_failure, key, inner)
            self._activity.handlers.note_start(handler, retries)
            patch = repr(getattr(cause, "patch", None))
            with self._at_work(handler, cause):
                outcome = await execute(**call)
                if hasattr(cause, "patch") and (outcome.result, repr(cause.patch)) != (None, patch):
                    self._activity.handlers.note_patch(handler, cause)
                if getattr(cause, "activity", None) == "startup":
                    self._after_startup_handler(outcome, retries)
                return self._hurried(outcome, handler, cause, retries)

        replace(undo, execution, "execute_handler_once", execute_in_a_test)

    @asynccontextmanager
    async def _noting_failure(self, key: tuple[str, str], inner: Any) -> AsyncIterator[None]:
        """Note what an `on.event` handler raises, which kopf logs and leaves out of its outcome."""
        self._activity.handlers.failed_events.pop(key, None)
        try:
            async with inner():
                yield
        except Exception as error:
            if not isinstance(error, kopf.TemporaryError):  # That one waits for a later event.
                self._activity.handlers.failed_events[key] = error
            raise

    def _at_work(self, handler: Any, cause: Any) -> Any:
        # Timers and daemons go on for ever. The other handlers react to an event, and end.
        if hasattr(cause, "reason") or hasattr(cause, "event"):
            resource = qualified(cause.resource.plural, cause.resource.group)
            return self._activity.during(f"the handler {handler.id}", resource)
        return nullcontext()

    def _after_startup_handler(self, outcome: execution.Outcome, retries: int) -> None:
        self._hide_rivals_label()  # The handler may have set another storage.
        self._hurry_kopf()
        persistence = self._settings.persistence
        for storage, method in (
            (persistence.diffbase_storage, "store"),
            (persistence.progress_storage, "store"),
            (persistence.progress_storage, "touch"),
        ):
            noting = noting_fields(getattr(storage, method))
            self._cleanup.enter_context(mock.patch.object(storage, method, noting))
        if (finalizer := persistence.finalizer) not in KOPF_FINALIZERS:
            KOPF_FINALIZERS.add(finalizer)
            self._cleanup.callback(KOPF_FINALIZERS.discard, finalizer)
        if outcome.exception and (outcome.final or retries >= _QUICK_RETRIES):
            self._error = outcome.exception

    def _hurried(
        self, outcome: execution.Outcome, handler: Any, cause: Any, retries: int
    ) -> execution.Outcome:
        """Cut the delay before a handler's next try, unless it is polling or stuck."""
        error = outcome.exception
        key = (self, handler.id, getattr(cause, "body", {}).get("metadata", {}).get("uid"))
        self._activity.stuck.pop(key, None)
        if error and outcome.final:
            self._activity.handlers.failed.setdefault(handler.id, error)
        if error is None or outcome.delay is None:
            return outcome
        if isinstance(error, kopf.TemporaryError):
            if retries >= _QUICK_RETRIES:
                return outcome
        elif retries + 1 >= _MOST_FAILURES:
            package = package_of_handler(handler)
            why = f"has failed {retries + 1} times in a row, with {describe_error(error, package)}"
            self._activity.stuck[key] = f"The handler {handler.id} {why}."
            return outcome
        else:  # A timer that fails writes nothing, but is not done either.
            self._activity.note(f"the handler {handler.id}")
        self._activity.retries += 1
        is_alone = self._activity.needs_no_time and self._loop.has_one_job
        return dataclasses.replace(outcome, delay=min(outcome.delay, 0 if is_alone else BACKOFF))

    def _hide_rivals_label(self) -> None:
        """Keep the rival's label out of kopf's diffs, as it is only there to move the version.

        If it set off `on.update` handlers, their results would look like differences, or they
        would make up for a lost write by luck.
        """
        ignored = self._settings.persistence.diffbase_storage.ignored_fields
        ignored.append(("metadata", "labels", MARK))


def _keep_logging(undo: ExitStack) -> None:
    """Have `undo` put back the loggers that `kopf run` configures: the root and asyncio's."""
    root, asyncio_log = logging.getLogger(), logging.getLogger("asyncio")
    earlier = list(root.handlers)

    def remove_handler() -> None:
        for handler in list(root.handlers):
            if handler not in earlier and package_of(type(handler).__module__) == "kopf":
                root.removeHandler(handler)

    undo.callback(remove_handler)
    undo.callback(root.setLevel, root.level)
    replace(undo, asyncio_log, "handlers", list(asyncio_log.handlers))
    replace(undo, asyncio_log, "propagate", asyncio_log.propagate)
