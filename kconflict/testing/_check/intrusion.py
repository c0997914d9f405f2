"""Let a rival in at a certain moment of a run."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from enum import Enum, auto

from kconflict.testing._check.edits import FINALIZER
from kconflict.testing._check.gate import Gate
from kconflict.testing._check.made_edits import has_effect, make_edits, release_finalizer
from kconflict.testing._check.run import Intruder, Run
from kconflict.testing._check.snapshot import ObjectName
from kconflict.testing._check.steps import Step, StepKey
from kconflict.testing._http import HttpRequest, HttpResponse, Send
from kconflict.testing._rival import Edit


class Timing(Enum):
    """When the rival gets in, measured against one step of the run."""

    BEFORE = auto()
    AFTER = auto()
    # Along with the step, so that the program never sees the one without the other. With no step,
    # at the start of the run. An edit that cannot be made yet goes with a later write.
    WITHIN = auto()


@dataclass(frozen=True)
class Intrusion:
    """The plan for the rival in one run: to edit `target` at a certain moment."""

    timing: Timing
    step: StepKey | None
    target: ObjectName
    edits: tuple[Edit, ...] = ()  # With none, only the object's version moves.

    def __call__(self, run: Run) -> Intruder:
        return _EditingRival(run, self)


class TimedRival(Intruder, ABC):
    """Gets in when its plan says. A subclass says what it does then."""

    def __init__(self, run: Run, plan: Intrusion) -> None:
        super().__init__(run)
        self.plan = plan
        self.gate = Gate()
        self.has_reached_step = False  # Only for the timing WITHIN.

    @abstractmethod
    def get_in(self, step: Step) -> bool:
        """Do the rival's work before or after a step, and tell whether the server took it."""

    @abstractmethod
    def get_in_early(self) -> None:
        """Do as much of the rival's work as can be done by now, for the timing WITHIN."""

    @abstractmethod
    def is_retry(self, step: Step, status: int) -> bool:
        """Tell whether a step is the program's return to the write that was upset."""

    def is_within(self, step: Step) -> bool:
        return self._is_at(step, Timing.WITHIN)

    def begin(self) -> None:
        if self.plan.step is None:
            self.has_reached_step = True
            self.get_in_early()

    def serve(self, step: Step, request: HttpRequest, send: Send) -> HttpResponse:
        with self.around(step):
            if not step.is_write:
                self.gate.wait_until_open()
            response = send(request)
        run = self.run
        if run.waiter.expects_retry:
            if self.is_retry(step, response.code):
                run.waiter.note_retry()
        elif run.was_disturbed and step.is_write_to(self.plan.target) and response.code >= 300:
            run.waiter.expect_retry()
        has_gate = request.is_watch and self.plan.timing is Timing.WITHIN
        return self.gate.in_front_of(response) if has_gate else response

    @contextmanager
    def around(self, step: Step) -> Iterator[None]:
        if self._is_at(step, Timing.BEFORE) and self.get_in(step):
            self.run.note_disturbed(step)
        is_within = self.is_within(step)
        with self.gate.closed() if is_within else nullcontext():
            yield
            if is_within:
                self.has_reached_step = True
                self.get_in_early()
        if self._is_at(step, Timing.AFTER) and self.get_in(step):
            self.run.note_disturbed(step)
        if step.method != "GET":
            self.after_any_write()

    def _is_at(self, step: Step, timing: Timing) -> bool:
        return (self.plan.step, self.plan.timing) == (step.key, timing)


class _EditingRival(TimedRival):
    def __init__(self, run: Run, plan: Intrusion) -> None:
        super().__init__(run, plan)
        self._edits_to_make = plan.edits

    def get_in(self, step: Step) -> bool:
        try:
            return self._edit(self.plan.edits)
        except BaseException as error:  # pytest.fail() raises no Exception.
            self.run.rival_error = error
            return False

    def get_in_early(self) -> None:
        run = self.run
        if item := run.reader.read(run.keys.name_of(self.plan.target)):
            ready = tuple(edit for edit in self._edits_to_make if has_effect(edit, item))
            if ready and self._edit(ready) and run.made_edits:
                run.was_disturbed = True
                self.gate.hide_versions_before(run.made_edits.after)
                taken = run.made_edits.edits
                self._edits_to_make = tuple(one for one in self._edits_to_make if one not in taken)

    def is_retry(self, step: Step, status: int) -> bool:
        return step.is_write_to(self.plan.target) and status < 300

    def is_within(self, step: Step) -> bool:
        is_due = self.has_reached_step and bool(self._edits_to_make) and step.method != "GET"
        return super().is_within(step) or (is_due and step.target == self.plan.target)

    def serve(self, step: Step, request: HttpRequest, send: Send) -> HttpResponse:
        edits_before = self.run.made_edits
        response = super().serve(step, request, send)
        if step.is_write and self.has_reached_step and self.run.made_edits is not edits_before:
            # The rival has come along with this write, so the answer has to show its edit too.
            path = step.at.path(step.at.subresource)
            fresh = self.run.backdoor.send(HttpRequest("GET", path, request.headers)).whole()
            return fresh._replace(code=response.code) if fresh.code == 200 else response
        return response

    def after_any_write(self) -> None:
        run = self.run
        if run.made_edits and FINALIZER in run.made_edits.after["metadata"].get("finalizers", ()):
            release_finalizer(run.rival, run.reader.address_of(run.keys.name_of(self.plan.target)))

    def _edit(self, edits: tuple[Edit, ...]) -> bool:
        run = self.run
        run.written.add(name := run.keys.name_of(self.plan.target))
        made = make_edits(run.rival, run.reader.address_of(name), edits)
        run.made_edits = made or run.made_edits
        run.rival_was_refused = made is None
        return made is not None
