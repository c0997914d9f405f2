"""One run of a scenario: record its steps, let the rival in, and save the objects it leaves."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext

from kconflict._address import Address
from kconflict._json.encode import Json
from kconflict._json.server_fields import with_string_data_as_data
from kconflict.testing._activity import is_routine
from kconflict.testing._check import bookkeeping, intrusion
from kconflict.testing._check.edits import FINALIZER, edits_that_fit
from kconflict.testing._check.gate import Gate
from kconflict.testing._check.intrusion import CreateToCopy, Intrusion, MadeEdits, Timing
from kconflict.testing._check.snapshot import ObjectName, ObjectReader, Snapshot, own_fields
from kconflict.testing._check.steps import BY_THE_TEST, Step, StepKeys, changed_fields
from kconflict.testing._http import Backdoor, HttpRequest, HttpResponse
from kconflict.testing._rival import Edit, Rival

_RETRY_WITHIN = 5  # The seconds that a program has to come back to a write that was upset.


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
        plan: Intrusion | None,
        *,
        notes_changes: bool,
        waits_for_retry: bool,
    ) -> None:
        self._backdoor, self._rival, self._reader = backdoor, rival, reader
        self._plan = plan
        self._notes_changes = notes_changes
        self._waits_for_retry = waits_for_retry
        self._lock = threading.Lock()
        self._object_locks: dict[ObjectName, threading.Lock] = defaultdict(threading.Lock)
        self._gate = Gate()
        self._has_reached_step = False  # A rival with the timing WITHIN has reached its step.
        self._edits_to_make: tuple[Edit, ...] = plan.edits if plan else ()
        self._answered_writes: list[tuple[str, Address, int]] = []  # kopf's own too.
        self._retry_due: float | None = None
        self._retried = threading.Event()

        self.keys = keys
        self.steps: list[Step] = []
        self.written: set[ObjectName] = set()
        self.loaded: Snapshot = {}  # What the test's own `load` left.
        self.snapshots: list[Snapshot] = []  # One for each `wait_until_quiet`, and one at the end.
        self.error: BaseException | None = None  # What the scenario or a handler raised.
        self.failed_handler: str | None = None
        self.dead_threads: list[str] = []  # A sentence about each.
        self.rival_error: BaseException | None = None

        self.rival_got_in = False
        self.steps_before_rival: list[Step] = []
        self.writes_before_rival: list[tuple[str, Address, int]] = []
        self.snapshots_before_rival = 0
        self.rival_was_refused = False
        self.made_edits: MadeEdits | None = None
        self.raced_create: CreateToCopy | None = None

    def begin(self) -> None:
        if self._plan and self._plan.step is None:
            self._has_reached_step = True
            self._let_rival_in_early()

    def take_snapshot(self) -> None:
        self.snapshots.append(
            self._reader.snapshot(self.written.copy(), keep_original=not self._plan)
        )

    @property
    def was_retried(self) -> bool:
        return self._retried.is_set()

    def wait_for_late_retry(self) -> bool:
        """Wait for the program to come back to the write that was upset, and tell whether it did.

        A program that backs off is quiet for a while, and yet not done.
        """
        if self._retry_due is None or self.was_retried or not self._waits_for_retry:
            return False
        return self._retried.wait(self._retry_due - time.monotonic())

    def serve_read(self, request: HttpRequest, at: Address) -> HttpResponse:
        if is_routine(at.resource):
            return self._backdoor.send(request)
        step = self._add_step(at._replace(name=at.name or request.selected_name), "GET")
        with self._rival_around(step, request):
            self._gate.wait_until_open()
            response = self._backdoor.send(request)
        self._note_answer(step, response.code)
        has_gate = request.is_watch and self._plan and self._plan.timing is Timing.WITHIN
        return self._gate.in_front_of(response) if has_gate else response

    def serve_write(self, request: HttpRequest, at: Address) -> HttpResponse:
        if is_routine(at.resource):
            return self._backdoor.send(request)
        if request.method == "DELETE" and not at.name:
            return self._delete_collection(request, at)
        at = at._replace(name=at.name or request.name_in_body)
        if self._is_only_bookkeeping(request, at):
            self.written.add(ObjectName.of(at))
            response = self._backdoor.send(request)
            self._release_finalizer()
        else:
            response = self._serve_own_write(request, at)
        self._answered_writes.append((request.method, at, response.code))
        return response

    def _serve_own_write(self, request: HttpRequest, at: Address) -> HttpResponse:
        content_type = request.headers.get_content_type() if request.method == "PATCH" else ""
        step = self._add_step(at, request.method, at.subresource, content_type)
        step.path, step.has_version = request.path, request.has_version
        with self._rival_around(step, request):
            with self._study(step) if self._notes_changes and at.name else nullcontext():
                response = self._backdoor.send(request).whole()
                is_new = response.code == 201 and not at.subresource
                self._note_written(step, response.code, response.metadata if is_new else {})
            edits_before = self.made_edits
        self._note_answer(step, response.code)
        if self._is_at(step, Timing.IN_PLACE_OF_ANSWER) and step.is_create:
            self._note_rival_got_in(step)
            self._retry_due = time.monotonic() + _RETRY_WITHIN
            return response._replace(is_lost=True)
        if self._has_reached_step and self.made_edits is not edits_before:
            # The rival has come along with this write, so the answer has to show its edit too.
            path = step.at.path(at.subresource)
            fresh = self._backdoor.send(HttpRequest("GET", path, request.headers)).whole()
            return fresh._replace(code=response.code) if fresh.code == 200 else response
        return response

    def serve_test(self, at: Address, manifest: Json, write: Callable[[], Json | None]) -> None:
        """Carry out a `load` or a `delete` of the test's own. `write` returns what it stored."""
        if is_routine(at.resource):
            write()
            return
        step = self._add_step(at, BY_THE_TEST)
        self._reader.note_served(at)
        earlier = self._reader.read(ObjectName.of(at)) if at.name else None
        with self._rival_around(step, None):
            stored = write()
            self._note_written(step, 200, stored["metadata"] if stored and not earlier else {})
        name = ObjectName.of(step.at)
        given = with_string_data_as_data(manifest) if at.resource == "secrets" else manifest
        step.fields = set(changed_fields({}, self._reader.comparable(name, given)))
        self.loaded[name] = self._reader.saved(name, stored)

    def _add_step(self, at: Address, *manner: str) -> Step:
        with self._lock:
            self.steps.append(step := Step(self.keys.next(at, *manner), at))
        return step

    def _note_written(self, step: Step, status: int, created: Json) -> None:
        """Add the object of a write to the snapshots. `created` is its metadata, if it is new."""
        if created.get("uid") and created.get("name"):
            step.created_uid, step.at = created["uid"], step.at._replace(name=created["name"])
            self.keys.note_generated(ObjectName.of(step.at), step.target)
        if step.at.name and status not in (404, 405):
            self._reader.note_served(step.at)
            self.written.add(ObjectName.of(step.at))

    def _note_answer(self, step: Step, status: int) -> None:
        """Record a step's status, and whether the step is the upset write or a return to it."""
        step.status = status
        if not (self._plan and self.rival_got_in):
            return
        target = self._plan.target
        if self._retry_due is None:
            if step.is_write and step.target == target and status >= 300:
                self._retry_due = time.monotonic() + _RETRY_WITHIN
        elif self._plan.create or self._plan.timing is Timing.IN_PLACE_OF_ANSWER:
            if step.target.resource == target.resource:  # A look is enough to find it there.
                self._retried.set()
        elif step.is_write and step.target == target and status < 300:
            self._retried.set()

    @contextmanager
    def _study(self, step: Step) -> Iterator[None]:
        """Note what the write in the block changes, and which edits of a rival would fit that."""
        name, at = ObjectName.of(step.at), self._reader.in_usual_version(step.at)
        with self._object_locks[name]:  # Or another thread's write would be taken for this one's.
            before = self._rival.read(at)
            yield
            after = before and self._rival.read(at)
        if before and after:
            old, new = (
                bookkeeping.without_kopfs_finalizer(self._reader.comparable(name, item))
                for item in (before, after)
            )
            step.object_before = self._reader.saved(name, before)
            step.fields = set(changed_fields(old, new))
            if step.method != "DELETE":
                step.fitting_edits = edits_that_fit(old, new, is_secret=name.resource == "secrets")

    def _is_only_bookkeeping(self, request: HttpRequest, at: Address) -> bool:
        if not bookkeeping.is_kopfs_patch(request) or (stored := self._rival.read(at)) is None:
            return False
        self._reader.note_served(at)
        versions = (stored, bookkeeping.patched(request, at, stored))
        return bookkeeping.has_same_work(*map(own_fields, versions))

    def _delete_collection(self, request: HttpRequest, at: Address) -> HttpResponse:
        for item in self._backdoor.ask("GET", request.target)[1].get("items") or ():
            self._reader.note_served(at)
            metadata = item["metadata"]
            self.written.add(ObjectName(at.resource, metadata.get("namespace"), metadata["name"]))
        return self._backdoor.send(request)

    def _is_at(self, step: Step, timing: Timing) -> bool:
        return bool(self._plan and (self._plan.step, self._plan.timing) == (step.key, timing))

    @contextmanager
    def _rival_around(self, step: Step, request: HttpRequest | None) -> Iterator[None]:
        """Let the rival in before or after the block that carries out a step, if it is due."""
        plan = self._plan
        if self._is_at(step, Timing.BEFORE):
            self._let_rival_in(step, request)
        is_within = self._is_at(step, Timing.WITHIN) or (
            self._has_reached_step
            and bool(self._edits_to_make)
            and step.method != "GET"
            and step.target == (plan and plan.target)
        )
        with self._gate.closed() if is_within else nullcontext():
            yield
            if is_within:
                self._has_reached_step = True
                self._let_rival_in_early()
        if self._is_at(step, Timing.AFTER):
            self._let_rival_in(step, request)
        if step.method != "GET":
            self._release_finalizer()

    def _let_rival_in(self, step: Step, request: HttpRequest | None) -> None:
        assert self._plan
        if self._plan.create and request:
            self.raced_create = CreateToCopy(request, self._uids())
            got_in = self._create(request, step.at)
        else:
            try:
                got_in = self._edit(self._plan.edits)
            except BaseException as error:  # pytest.fail() raises no Exception.
                self.rival_error, got_in = error, False
        if got_in:
            self._note_rival_got_in(step)

    def _let_rival_in_early(self) -> None:
        """Do as much of the rival's work as can be done by now."""
        assert self._plan
        if isinstance(create := self._plan.create, CreateToCopy):
            at = self._reader.address_of(self._plan.target)
            # A program that deletes and creates an object may have it there from the start anyway.
            is_there = self._reader.read(self._plan.target) is not None
            self.rival_got_in = is_there or self._create(create.with_uids(self._uids()), at)
        elif item := self._reader.read(self.keys.name_of(self._plan.target)):
            ready = tuple(edit for edit in self._edits_to_make if intrusion.has_effect(edit, item))
            if ready and self._edit(ready) and self.made_edits:
                self.rival_got_in = True
                self._gate.hide_versions_before(self.made_edits.after)
                taken = self.made_edits.edits
                self._edits_to_make = tuple(one for one in self._edits_to_make if one not in taken)

    def _note_rival_got_in(self, step: Step) -> None:
        self.steps_before_rival = self.steps[: self.steps.index(step)]
        self.writes_before_rival = self._answered_writes.copy()
        self.snapshots_before_rival = len(self.snapshots)
        self.rival_got_in = True

    def _edit(self, edits: tuple[Edit, ...]) -> bool:
        assert self._plan
        name = self.keys.name_of(self._plan.target)
        self.written.add(name)
        made = intrusion.make_edits(self._rival, self._reader.address_of(name), edits)
        self.made_edits = made or self.made_edits
        self.rival_was_refused = made is None
        return made is not None

    def _create(self, request: HttpRequest, at: Address) -> bool:
        self.written.add(ObjectName.of(at))
        return self._backdoor.send(request).whole().code == 201

    def _uids(self) -> dict[ObjectName, str]:
        return {step.target: step.created_uid for step in self.steps.copy() if step.created_uid}

    def _release_finalizer(self) -> None:
        made = self.made_edits
        if self._plan and made and FINALIZER in made.after["metadata"].get("finalizers", ()):
            name = self.keys.name_of(self._plan.target)
            intrusion.release_finalizer(self._rival, self._reader.address_of(name))


def paired_waits(runs: Iterable[Run]) -> int:
    """Return at how many waits the runs can be compared: at none, unless each has had as many."""
    counts = {len(run.snapshots) - 1 for run in runs}  # The last snapshot is that of the end.
    return counts.pop() if len(counts) == 1 else 0
