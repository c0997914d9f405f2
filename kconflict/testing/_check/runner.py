"""Run a scenario once, and put the server back as it was."""

from collections.abc import Callable
from typing import NamedTuple

from kconflict._writes import fights
from kconflict.testing._activity import Activity, holds_within
from kconflict.testing._check import scenario
from kconflict.testing._check.intrusion import Intrusion
from kconflict.testing._check.run import Run
from kconflict.testing._check.snapshot import ObjectName, ObjectReader
from kconflict.testing._check.steps import StepKeys
from kconflict.testing._faults import Faults
from kconflict.testing._fence import fenced
from kconflict.testing._http import Backdoor
from kconflict.testing._kinds import CRDS
from kconflict.testing._rival import Rival

_CRD_CLEANUP = "customresourcecleanup.apiextensions.k8s.io"
_CRD_GOES_WITHIN = 10  # It never goes if one of its objects has a finalizer.


class ServerParts(NamedTuple):
    """The parts of a test server that a check works with."""

    backdoor: Backdoor
    rival: Rival
    faults: Faults
    activity: Activity
    checkpoint: Callable[[], Callable[[], None]]  # Its result puts the server back as it is now.
    show_progress: Callable[[str], None]


class Runner:
    """Runs one scenario as often as a check asks, each time from the same state."""

    def __init__(
        self, server: ServerParts, function: Callable[[], object], reader: ObjectReader
    ) -> None:
        self._server = server
        self._function = function
        self._reader = reader
        self._restore = server.checkpoint()
        self._known: list[ObjectName] = []  # The objects of the first run.
        self.made_up: set[ObjectName] = set()  # Those that had another name in a later one.
        self.undisturbed: list[Run] = []
        self.current: Run | None = None

    def run_undisturbed(self) -> None:
        """Add an undisturbed run. If the program fails without a rival, raise its exception."""
        is_first = not self.undisturbed
        run = self.run(None)
        if run.error:
            if run.failed_handler:
                run.error.add_note(f"The handler {run.failed_handler} failed with no rival about.")
            raise run.error
        self.undisturbed.append(run)
        if is_first:
            self._known = list(dict.fromkeys(step.target for step in run.steps))
        self.made_up |= {step.target for step in run.steps if ObjectName.of(step.at) != step.target}

    def run(self, plan: Intrusion | None, *, waits_for_retry: bool = True) -> Run:
        server = self._server
        run = Run(
            server.backdoor,
            server.rival,
            self._reader,
            StepKeys(self._known, self.made_up),
            plan,
            notes_changes=not self.undisturbed,
            waits_for_retry=waits_for_retry,
        )
        server.activity.failed_handlers.clear()
        server.activity.failed_events.clear()
        with server.faults.set_aside(), fenced(), scenario.noting_dead_threads(run.dead_threads):
            self.current = run
            try:
                run.begin()
                run.error = scenario.call(self._function)
                self._finish(run, has_rival=plan is not None)
                if not (plan or run.error):
                    server.faults.assert_all_spent()
            finally:
                self.current = None
                self._restore()
                fights.forget()  # Putting a field back is no other manager's doing.
        self._reader.note_initial(run.written)
        return run

    def _finish(self, run: Run, *, has_rival: bool) -> None:
        server = self._server
        server.activity.wait_until_idle()
        server.faults.raise_rival_error()
        if run.rival_error:
            raise run.rival_error
        failures = list(server.activity.failed_handlers.items())
        # After a race, other code may make up for an `on.event` handler, so the objects decide.
        if not has_rival:
            events = server.activity.failed_events.copy()
            failures += [(handler, error) for (handler, _), error in events.items()]
        if failures and not run.error:
            run.failed_handler, run.error = failures[0]
        self._let_deleted_crds_go(run)
        run.take_snapshot()

    def _let_deleted_crds_go(self, run: Run) -> None:
        """Wait while the server deletes a CRD's objects, or it would delete restored ones too."""
        names = [name for name in run.written.copy() if name.resource == CRDS]

        def are_done() -> bool:
            crds = filter(None, map(self._reader.read, names))
            return all(_CRD_CLEANUP not in crd["metadata"].get("finalizers", ()) for crd in crds)

        holds_within(_CRD_GOES_WITHIN, are_done)
