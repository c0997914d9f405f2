"""One call of `check_conflicts`: the order of its runs, and what is concluded from them."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from kconflict import _validate
from kconflict.testing._check import bookkeeping, findings, scenario, self_conflict
from kconflict.testing._check.case import Case
from kconflict.testing._check.compare import Field, Role, fields_that_differ
from kconflict.testing._check.console import cut_short
from kconflict.testing._check.disturbances import DISTURBANCES
from kconflict.testing._check.disturbances.base import Disturbance
from kconflict.testing._check.findings import Finding
from kconflict.testing._check.run import Run, paired_waits
from kconflict.testing._check.runner import MOST_OUTPUT, Runner, ServerParts
from kconflict.testing._check.snapshot import ObjectReader
from kconflict.testing._check.steps import Step, StepKey
from kconflict.testing._faults import Aim, check_rival
from kconflict.testing._rival import Edit

_MOST_WRITES = 200
# A finding has to come in this many runs with the rival, and in none of this many without. A field
# that flips like a coin comes out the same in all of the latter once in 128 checks.
_RUNS_WITH_RIVAL = 3
_RUNS_WITHOUT_RIVAL = 8
# A program that races with itself gets up to this many undisturbed runs, for up to so many seconds.
_RUNS_FOR_SELF_CONFLICTS = 50
_TIME_FOR_SELF_CONFLICTS = 4
_SLOW = 3  # Progress is shown after this many seconds, and then less and less often.
_MOST_LOGS = 4


class ConflictCheck:
    """Disturbs each write of a scenario in turn, and confirms what seems to go wrong."""

    def __init__(
        self,
        server: ServerParts,
        function: Callable[[], object],
        users_rival: Edit | None,
        ignore: Iterable[str],
        skip_resources: Iterable[str],
    ) -> None:
        _validate.function("scenario", function)
        check_rival(users_rival)
        bookkeeping.KOPF_FIELDS.clear()
        self._users_rival = users_rival
        self._reader = ObjectReader(server.backdoor, _checked_pointers(ignore))
        skipped = _strings("skip_resources", skip_resources, "resources")
        self._skipped = [Aim(one, None).checked("Each entry of skip_resources") for one in skipped]
        self._console = server.console
        self._shown_at, self._pause = time.monotonic(), float(_SLOW)
        self._notes: dict[str, list[str]] = defaultdict(list)  # What each heading applies to.
        self._findings: list[Finding] = []
        self.runner = Runner(server, function, self._reader)
        self.checked: dict[StepKey, Step] = {}  # Each write, as it went in its first trial.

    def execute(self) -> str | None:
        """Make all the runs. Return the message with which the test has to fail, if it has to."""
        self._console.attach("output before the check", self._console.take_output())
        try:
            failure = self._execute()
        except Exception:
            self._console.attach("log of the last run", "\n".join(self.runner.last_output))
            raise
        if not failure:
            return None
        logs = {f"finding {n}": one.output for n, one in enumerate(self._findings[:_MOST_LOGS], 1)}
        for name, lines in (logs or {"the last run": self.runner.last_output}).items():
            text = "\n".join(cut_short(lines, MOST_OUTPUT // (len(logs) or 1)))
            self._console.attach(f"log of {name}", text)
        return failure

    def _execute(self) -> str | None:
        with scenario.interruptible():
            writes = self._learn_writes()
            trials = list(self._try_each(writes))
            # One more undisturbed run shows up a slow clock. If that has moved on during the
            # trials, it now differs from the first two runs.
            self._run_undisturbed_until(3)
            for trial, case in trials:
                self._investigate(trial, case)
            self_conflicts = self._find_self_conflicts()
        self._say_notes(trials, self_conflicts)
        failures = [findings.describe_self_conflict(self_conflicts)] if self_conflicts else []
        if self._findings:
            failures.append(findings.describe_all(self._findings, len(self.checked)))
        if not failures and (why := self._why_nothing_was_checked(writes)):
            failures.append(f"No write was checked{why}")
        # A thread that dies in only some of the runs may be another test's.
        if all(run.dead_threads for run in self.runner.undisturbed):
            failures.append(findings.describe_dead_threads(self.runner.undisturbed[0].dead_threads))
        return "\n\n".join(failures) or None

    def _say_notes(
        self, trials: list[tuple[Disturbance, Case]], self_conflicts: list[Field]
    ) -> None:
        """Say what the check did not cover, and what it saw that is no failure."""
        left_out = [field for field in self._varying_fields() if field not in self_conflicts]
        self._notes["left out, as it varies by itself"] += findings.describe_left_out(left_out)
        logs = [run.handlers for run in self.runner.undisturbed]
        never_ran = logs[0].registered.difference(*(log.ran for log in logs))
        self._notes["not covered, as these handlers never ran"] += sorted(never_ran)
        lost = [findings.name_of(case.write) for trial, case in trials if trial.loses_write(case)]
        how_many = f"{len(lost)} of the {len(self.checked)} writes"
        self._notes[f"a single 503 would lose {how_many} for good, as nothing tries again"] += lost
        for head, items in self._notes.items():
            if items:
                self._console.say(f"check_conflicts: {findings.describe_note(head, items)}")

    def _note(self, head: str, write: Step) -> None:
        self._notes[head].append(findings.name_of(write))

    def _learn_writes(self) -> list[Step]:
        self.runner.run_undisturbed()
        steps = self._not_skipped(self.runner.undisturbed[0])
        writes = [step for step in steps if step.is_create or step.is_for_existing_object]
        if len(writes) > _MOST_WRITES:
            raise ValueError(
                f"The scenario makes {len(writes)} writes, and each needs a run of its own. Split "
                f"it into scenarios of at most {_MOST_WRITES} writes, or use skip_resources."
            )
        self._run_undisturbed_until(2)
        return writes

    def _not_skipped(self, run: Run) -> list[Step]:
        return [step for step in run.steps if not any(s.matches(step.at) for s in self._skipped)]

    def _try_each(self, writes: list[Step]) -> Iterator[tuple[Disturbance, Case]]:
        """Make one run for each trial of each write."""
        # What only one undisturbed run writes varies by itself, so its loss would not show.
        in_second_run = {step.key for step in self.runner.undisturbed[1].steps}
        for number, write in enumerate(writes, 1):
            what = f"write {number} of {len(writes)}, {write.method} {write.at}"
            self._show_progress(what)
            if write.key in in_second_run:
                steps = self.runner.undisturbed[0].steps
                earlier = steps[: steps.index(write)]
                fixed = write.target not in self.runner.made_up
                trials = (kind(write, earlier, fixed, self._users_rival) for kind in DISTURBANCES)
                yield from ((trial, self._try(trial)) for trial in trials if trial.fits())
            if write.key not in self.checked:
                self._notes["unchecked"].append(f"{write.method} {write.at}, did not come again")

    def _try(self, trial: Disturbance) -> Case:
        run = self.runner.run(trial.start)
        case = Case(trial.write, self._reader, self.runner.undisturbed, [run])
        if run.was_disturbed:
            self.checked.setdefault(trial.write.key, case.write)
        elif run.error:
            raise run.error
        elif run.rival_was_refused:
            self._note("a trial was discarded, as the server refused the rival's edit", trial.write)
        else:
            self._note("a trial was discarded, as its step went another way", trial.write)
        return case

    def _investigate(self, trial: Disturbance, case: Case) -> None:
        """Gather more runs for a suspect until it is cleared, or else record it as a finding."""
        if not trial.is_suspect(case):
            return
        self._show_progress(f"taking a closer look at {trial.write.method} {trial.write.at}")
        is_digested = trial.add_controls(case, self.runner)
        if case.erases_label():
            head = "the program erases other writers' labels, race or not, on the object of"
            self._note(head, trial.write)
        if not is_digested:
            # Go on with less of an edit that the program fails on even with no race.
            simpler_trials = trial.simpler()
            for simpler in simpler_trials:
                self._investigate(simpler, self._try(simpler))
            if not simpler_trials:
                head = "a trial was discarded, as the program fails on its rival even with no race"
                self._note(head, trial.write)
        elif self._is_confirmed(trial, case):
            self._record(Finding.of(trial, case))

    def _is_confirmed(self, trial: Disturbance, case: Case) -> bool:
        """Tell whether a suspect comes again with its rival, and stays away without."""
        while trial.is_suspect(case):
            if len(case.disturbed) < _RUNS_WITH_RIVAL:
                waits = trial.waits_for_retry(case)
                case.disturbed.append(self.runner.run(trial.start, waits_for_retry=waits))
            elif len(self.runner.undisturbed) < _RUNS_WITHOUT_RIVAL:
                self._run_undisturbed_until(len(self.runner.undisturbed) + 1)
            else:
                return True
        return False

    def _record(self, finding: Finding) -> None:
        related = [one for one in self._findings if one.has_same_cause(finding)]
        for earlier in reversed(related):
            self._findings.remove(earlier)
            finding = earlier.joined_with(finding)
        self._findings.append(finding)

    def _find_self_conflicts(self) -> list[Field]:
        """Return the fields that vary in an object on which the program conflicts with itself."""

        def runs() -> list[list[Step]]:
            return [self._not_skipped(run) for run in self.runner.undisturbed]

        def suspects() -> list[Field]:
            return self_conflict.contested(self._varying_fields(), runs())

        # Threads often lose the same writes in several runs in a row, so look for longer.
        deadline = time.monotonic() + _TIME_FOR_SELF_CONFLICTS
        while (
            self_conflict.has_raced(runs())
            and not suspects()
            and len(self.runner.undisturbed) < _RUNS_FOR_SELF_CONFLICTS
            and time.monotonic() < deadline
        ):
            self._run_undisturbed_until(len(self.runner.undisturbed) + 1)
        if suspects():  # It takes more runs to tell a lost write from a clock.
            self._run_undisturbed_until(_RUNS_WITHOUT_RIVAL)
        return [field for field in suspects() if not self_conflict.is_time_or_random(field)]

    def _varying_fields(self) -> list[Field]:
        """Return the fields that differ between undisturbed runs, at their end or at a wait."""
        runs = self.runner.undisturbed
        found = {
            (field.object, field.pointer): field
            for moment in (*range(paired_waits(runs)), -1)
            for field in fields_that_differ(
                {Role.UNDISTURBED: [run.snapshots[moment] for run in runs]}, self._reader.initial
            )
        }
        return list(found.values())

    def _run_undisturbed_until(self, count: int) -> None:
        while len(self.runner.undisturbed) < count:
            self._show_progress(f"undisturbed run number {len(self.runner.undisturbed) + 1}")
            self.runner.run_undisturbed()

    def _why_nothing_was_checked(self, writes: list[Step]) -> str | None:
        """Return the end of a sentence that says why no write was checked, unless one was."""
        sent = [step for step in self.runner.undisturbed[0].steps if step.is_write]
        if sent and all(step.status >= 300 for step in writes or sent):
            codes = " or ".join(map(str, sorted({step.status for step in writes or sent})))
            why = (
                f", as the server refused each one even without a rival, with {codes}. "
                "`requests` lists them."
            )
        elif self.checked:
            return None
        elif writes:
            why = (
                ", as none came again when the scenario was run again. It has to do the same each "
                "time, so make its objects, caches and counters inside it."
            )
        else:
            why = (
                ": the program wrote no object. Events, Leases, kopf's own patches, deleting a "
                "collection, `skip_resources`, `load` and `delete` do not count. Check that the "
                "program talks to this server, and that the scenario waits for its work, as with "
                "`wait_until_quiet()`."
            )
        return why

    def _show_progress(self, what: str) -> None:
        if time.monotonic() - self._shown_at >= self._pause:
            self._shown_at, self._pause = time.monotonic(), self._pause * 2
            self._console.say(f"check_conflicts: {what}")


def _strings(argument: str, given: Iterable[str], what: str) -> tuple[str, ...]:
    if not isinstance(given, Iterable):
        raise TypeError(f"{argument} takes a list of {what}, not {type(given).__name__}.")
    strings = (given,) if isinstance(given, str) else tuple(given)
    for string in strings:
        _validate.text(f"Each entry of {argument}", string)
    return strings


def _checked_pointers(ignore: Iterable[str]) -> tuple[str, ...]:
    pointers = _strings("ignore", ignore, "JSON pointers")
    for pointer in pointers:
        if not pointer.startswith("/") or pointer.endswith("/") or pointer == "/*":
            raise ValueError(
                'ignore takes JSON pointers to fields, such as "/status/attempts" or '
                f'"/metadata/annotations/example.com~1seen"; got {pointer!r}.'
            )
    return pointers
