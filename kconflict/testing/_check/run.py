"""One run of a scenario: record its steps, and save the objects it leaves."""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from kconflict._address import Address
from kconflict._json.diff import same
from kconflict._json.encode import Json
from kconflict._json.server_fields import with_string_data_as_data
from kconflict.testing._activity import is_routine
from kconflict.testing._check import bookkeeping
from kconflict.testing._check.edits import changed_fields, edits_that_fit
from kconflict.testing._check.limit import Limit
from kconflict.testing._check.made_edits import MadeEdits
from kconflict.testing._check.sender import sender_of
from kconflict.testing._check.snapshot import ObjectName, ObjectReader, Snapshot, own_fields
from kconflict.testing._check.steps import BY_THE_TEST, Step, StepKeys
from kconflict.testing._check.waiting import Waiter
from kconflict.testing._handlers import HandlerLog
from kconflict.testing._http import Backdoor, HttpRequest, HttpResponse, Send
from kconflict.testing._rival import Rival


class Intruder:
    """Interferes with one run. This base class does nothing, as suits an undisturbed run."""

    def __init__(self, run: "Run") -> None:
        self.run = run

    def begin(self) -> None:
        """Act before the scenario starts."""

    def serve(self, step: Step, request: HttpRequest, send: Send) -> HttpResponse:
        """Answer a request of the program. `send` passes it on to the server."""
        return send(request)

    def around(self, step: Step) -> AbstractContextManager[None]:
        """Act before or after a `load` or a `delete` of the test's own."""
        return nullcontext()

    def after_any_write(self) -> None:
        """Act after a write, be it one of kopf's own patches, which is no step."""


# Says how a run is disturbed, by making its intruder. One plan can serve for many runs.
Plan = Callable[["Run"], Intruder]


class Run:
    """The record of one run. The server's threads fill it in, as they pass on each request.

    With `notes_changes`, which the first run of a check has, it reads each object before and after
    a write, to learn which rivals fit that write.
    """

    def __init__(
        self,
        backdoor: Backdoor,
        rival: Rival,
        reader: ObjectReader,
        keys: StepKeys,
        waiter: Waiter,
        limit: Limit,
        plan: Plan | None,
        *,
        notes_changes: bool,
    ) -> None:
        self.backdoor, self.rival, self.reader, self.waiter = backdoor, rival, reader, waiter
        self.limit = limit
        self._keeps_originals = plan is None
        self._notes_changes = notes_changes
        self._lock = threading.Lock()
        self._object_locks: dict[ObjectName, threading.Lock] = defaultdict(threading.Lock)
        self._answered_writes: list[tuple[str, Address, int]] = []  # kopf's own too.

        self.keys = keys
        self.steps: list[Step] = []
        self.written: set[ObjectName] = set()
        self.loaded: Snapshot = {}  # What the test's own `load` left.
        self.snapshots: list[Snapshot] = []  # One for each `wait_until_quiet`, and one at the end.
        self.error: BaseException | None = None  # What the scenario or a handler raised.
        self.failed_handler: str | None = None
        self.dead_threads: list[str] = []  # A sentence about each.
        self.handlers = HandlerLog()
        self.reruns: list[Counter[str]] = []  # Those of the handlers, up to each snapshot.
        self.output: list[str] = []  # What it printed and logged, cut short.
        self.rival_error: BaseException | None = None

        self.was_disturbed = False
        # What had happened by then.
        self.steps_before: list[Step] = []
        self.writes_before: list[tuple[str, Address, int]] = []
        self.snapshots_before = 0
        self.rival_was_refused = False
        self.made_edits: MadeEdits | None = None
        self.intruder = (plan or Intruder)(self)

    def note_disturbed(self, step: Step) -> None:
        self.steps_before = self.steps[: self.steps.index(step)]
        self.writes_before = self._answered_writes.copy()
        self.snapshots_before = len(self.snapshots)
        self.was_disturbed = True

    def take_snapshot(self) -> None:
        self.reruns.append(self.handlers.reruns.copy())
        snapshot = self.reader.snapshot(self.written.copy(), keep_original=self._keeps_originals)
        self.snapshots.append(snapshot)

    def wait_until_quiet(self, seconds: float, timeout: float) -> None:
        self.waiter.until_quiet(seconds, timeout)
        self.take_snapshot()

    def steps_reached_by(self, other: "Run") -> list[Step]:
        """Return this run's steps up to where the other's scenario has raised, if it has."""
        if not other.error:
            return self.steps
        keys = {step.key for step in other.steps}
        for index, step in enumerate(self.steps):
            is_missed = step.method == BY_THE_TEST and step.key not in keys
            if is_missed or step.wait >= len(other.snapshots):
                return self.steps[:index]
        return self.steps

    def serve(self, request: HttpRequest, at: Address) -> HttpResponse:
        """Answer a GET or a write of the program, and record it."""
        if refusal := self.limit.refusal(request, at):
            return refusal
        if is_routine(at.resource):
            return self.backdoor.send(request)
        if request.method == "GET":
            return self._serve_read(request, at._replace(name=at.name or request.selected_name))
        if request.method == "DELETE" and not at.name:
            return self._delete_collection(request, at)
        at = at._replace(name=at.name or request.name_in_body)
        if self._is_only_bookkeeping(request, at):
            self.written.add(ObjectName.of(at))
            response = self.backdoor.send(request)
            self.intruder.after_any_write()
        else:
            response = self._serve_own_write(request, at)
        self._answered_writes.append((request.method, at, response.code))
        return response

    def _serve_read(self, request: HttpRequest, at: Address) -> HttpResponse:
        step = self._add_step(at, "GET")
        step.is_watch = request.is_watch
        if not request.is_watch:
            step.code = sender_of(request, self.handlers.packages).code
        response = self.intruder.serve(step, request, self.backdoor.send)
        step.status = response.code
        return response

    def _serve_own_write(self, request: HttpRequest, at: Address) -> HttpResponse:
        content_type = request.headers.get_content_type() if request.method == "PATCH" else ""
        step = self._add_step(at, request.method, at.subresource, content_type)
        step.path, step.has_version = request.path, request.has_version
        step.content = hash((at.name, request.method != "POST" and request.body))
        if bookkeeping.is_kopfs_patch(request):
            step.code = self.handlers.patched_by.get((at.plural, at.name), ())
        else:
            step.code = sender_of(request, self.handlers.packages).code

        def send(request: HttpRequest) -> HttpResponse:
            with self._study(step) if self._notes_changes and at.name else nullcontext():
                response = self.backdoor.send(request).whole()
                is_new = response.code == 201 and not at.subresource
                self._note_written(step, response.code, response.metadata if is_new else {})
            return response

        response = self.intruder.serve(step, request, send)
        step.status, step.is_answer_lost = response.code, response.is_lost
        return response

    def serve_test(self, at: Address, manifest: Json, write: Callable[[], Json | None]) -> None:
        """Carry out a `load` or a `delete` of the test's own. `write` returns what it stored."""
        if is_routine(at.resource):
            write()
            return
        step = self._add_step(at, BY_THE_TEST)
        self.reader.note_served(at)
        earlier = self.reader.read(ObjectName.of(at)) if at.name else None
        with self.intruder.around(step):
            stored = write()
            self._note_written(step, 200, stored["metadata"] if stored and not earlier else {})
        name = ObjectName.of(step.at)
        given = with_string_data_as_data(manifest) if at.resource == "secrets" else manifest
        step.fields = set(changed_fields({}, self.reader.comparable(name, given)))
        self.loaded[name] = self.reader.saved(name, stored)

    def _add_step(self, at: Address, *manner: str) -> Step:
        with self._lock:
            self.steps.append(step := Step(self.keys.next(at, *manner), at, len(self.snapshots)))
        return step

    def _note_written(self, step: Step, status: int, created: Json) -> None:
        """Add the object of a write to the snapshots. `created` is its metadata, if it is new."""
        if created.get("uid") and created.get("name"):
            step.created_uid, step.at = created["uid"], step.at._replace(name=created["name"])
            self.keys.note_generated(ObjectName.of(step.at), step.target)
        if step.at.name and status not in (404, 405):
            self.reader.note_served(step.at)
            self.written.add(ObjectName.of(step.at))

    @contextmanager
    def _study(self, step: Step) -> Iterator[None]:
        """Note what the write in the block changes, and which edits of a rival would fit that."""
        name, at = ObjectName.of(step.at), self.reader.in_usual_version(step.at)
        with self._object_locks[name]:  # Or another thread's write would be taken for this one's.
            before = self.rival.read(at)
            yield
            after = before and self.rival.read(at)
        if before and after:
            old, new = (
                bookkeeping.without_kopfs_finalizer(self.reader.comparable(name, item))
                for item in (before, after)
            )
            step.object_before = self.reader.saved(name, before)
            step.fields = set(changed_fields(old, new))
            if step.method != "DELETE":
                step.fitting_edits = edits_that_fit(old, new, is_secret=name.resource == "secrets")

    def _is_only_bookkeeping(self, request: HttpRequest, at: Address) -> bool:
        """Tell whether a write is a patch in which kopf changes only its own fields."""
        if not bookkeeping.is_kopfs_patch(request) or (stored := self.rival.read(at)) is None:
            return False
        self.reader.note_served(at)
        versions = map(own_fields, (stored, bookkeeping.patched(request, at, stored)))
        return same(*map(bookkeeping.without_kopfs_finalizer, versions))

    def _delete_collection(self, request: HttpRequest, at: Address) -> HttpResponse:
        for item in self.backdoor.ask("GET", request.target)[1].get("items") or ():
            self.reader.note_served(at)
            metadata = item["metadata"]
            self.written.add(ObjectName(at.resource, metadata.get("namespace"), metadata["name"]))
        return self.backdoor.send(request)


def paired_waits(runs: Iterable[Run]) -> int:
    """Return at how many waits the runs can be compared: at none, unless each has had as many."""
    counts = {len(run.snapshots) - 1 for run in runs}  # The last snapshot is that of the end.
    return counts.pop() if len(counts) == 1 else 0
