"""Run a scenario once, and put the server back as it was."""

from collections.abc import Callable
from typing import NamedTuple

from kconflict._writes import fights
from kconflict.testing._activity import Activity
from kconflict.testing._check import scenario
from kconflict.testing._check.console import Console, cut_short
from kconflict.testing._check.limit import Limit
from kconflict.testing._check.run import Plan, Run
from kconflict.testing._check.snapshot import ObjectName, ObjectReader
from kconflict.testing._check.steps import StepKeys
from kconflict.testing._check.waiting import Idleness, Waiter
from kconflict.testing._faults import Faults
from kconflict.testing._fence import fenced, note_if_from_another_loop
from kconflict.testing._http import Backdoor
from kconflict.testing._rival import Rival

MOST_OUTPUT = 32  # The lines of output that a failing check shows, for all findings together.


class ServerParts(NamedTuple):
    """The parts of a test server that a check works with."""

    backdoor: Backdoor
    rival: Rival
    faults: Faults
    activity: Activity
    checkpoint: Callable[[], Callable[[], None]]  # Its result puts the server back as it is now.
    console: Console


class Runner:
    """Runs one scenario as often as a check asks, each time from the same state."""

    def __init__(
        self, server: ServerParts, function: Callable[[], object], reader: ObjectReader
    ) -> None:
        self._server = server
        self._function = function
        self._reader = reader
        self._idleness = Idleness(server.activity)
        self._restore = server.checkpoint()
        self._known: list[ObjectName] = []  # The objects of the first run.
        self._shared_runs: list[tuple[Plan, Run]] = []
        self.made_up: set[ObjectName] = set()  # Those that had another name in a later one.
        self.undisturbed: list[Run] = []
        self.last_output: list[str] = []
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

    def run(self, plan: Plan | None, *, waits_for_retry: bool = True) -> Run:
        server, is_first = self._server, not self.undisturbed
        run = Run(
            server.backdoor,
            server.rival,
            self._reader,
            StepKeys(self._known, self.made_up),
            Waiter(self._idleness, is_first=is_first, waits_for_retry=waits_for_retry),
            Limit([one.limit for one in self.undisturbed] if plan else []),
            plan,
            notes_changes=is_first,
        )
        server.activity.handlers = run.handlers
        with (
            server.faults.set_aside(),
            fenced(self._idleness.note_request),
            scenario.noting_dead_threads(run.dead_threads, tell_pytest=is_first),
        ):
            self.current = run
            try:
                run.intruder.begin()
                run.error = scenario.call(self._function)
                note_if_from_another_loop(run.error)
                self._finish(run, has_rival=plan is not None)
                if not (plan or run.error):
                    server.faults.assert_all_spent()
            finally:
                self.current = None
                self._restore()
                fights.forget()  # Putting a field back is no other manager's doing.
        self._reader.note_initial(run.written)
        output = server.console.take_output().splitlines()
        self.last_output = run.output = cut_short(output, MOST_OUTPUT)
        return run

    def run_once(self, plan: Plan) -> Run:
        """Return the run for a plan. One serves all writes to an object with the same rival."""
        for earlier_plan, run in self._shared_runs:
            if earlier_plan == plan:
                return run
        self._shared_runs.append((plan, run := self.run(plan)))
        return run

    def has_digested(self, run: Run) -> bool:
        """Tell whether the rival got in, and the program did its work all the same.

        It may raise after its last write, as a scenario does that asserts on the result.
        """
        made, usual = (
            {step.key for step in one.steps if step.is_write and step.status < 300}
            for one in (run, self.undisturbed[0])
        )
        return run.was_disturbed and (not run.error or made >= usual)

    def _finish(self, run: Run, *, has_rival: bool) -> None:
        self._server.activity.wait_until_idle()
        self._reader.wait_for_deleted_crds(run.written.copy())
        self._server.faults.raise_rival_error()
        if run.rival_error:
            raise run.rival_error
        failures = list(run.handlers.failed.items())
        # After a race, other code may make up for an `on.event` handler, so the objects decide.
        if not has_rival:
            events = run.handlers.failed_events.copy()
            failures += [(handler, error) for (handler, _), error in events.items()]
        run.error = run.limit.error or run.error
        if failures and not run.error:
            run.failed_handler, run.error = failures[0]
        run.take_snapshot()
