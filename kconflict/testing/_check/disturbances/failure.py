"""What the disturbances share in which a write fails, with no rival.

If the program then tries again in any way, every field has to end as in an undisturbed run. If it
does not, there is no finding: a job may rightly report its failure and stop.
"""

from abc import abstractmethod
from collections import Counter
from collections.abc import Hashable

from kconflict.testing._check.case import Case
from kconflict.testing._check.disturbances.base import Advice, Disturbance
from kconflict.testing._check.run import Intruder, Run, paired_waits
from kconflict.testing._check.steps import BY_THE_TEST, Step
from kconflict.testing._http import HttpRequest, HttpResponse, Send

DECIDE_FROM_WHAT_IS_STORED = (
    "Make each step decide from what is stored whether it is still to be done, and not from "
    "another step or a variable."
)


class Failure(Disturbance):
    """One write fails, and a retry has to end as if it had not."""

    @abstractmethod
    def fail(self, step: Step, request: HttpRequest, send: Send) -> HttpResponse:
        """Return the answer to the write. `send` passes it on to the server."""

    def is_return(self, step: Step) -> bool:
        """Tell whether the program has come back to the write, so that no wait need go on."""
        return self._what(step) == self._what(self.write)

    def start(self, run: Run) -> Intruder:
        return _Failing(run, self)

    def is_suspect(self, case: Case) -> bool:
        if not all(self.retry_in(run, case, None) for run in case.disturbed):
            return False
        # Until the program has tried again, it has not had its chance.
        waits = range(paired_waits([*case.undisturbed, *case.disturbed]))
        settled = (n for n in waits if all(self.retry_in(run, case, n) for run in case.disturbed))
        case.first_wait = next(settled, len(waits))
        return case.is_suspect()

    def waits_for_retry(self, case: Case) -> bool:
        return True  # It may come late, and never get as far as the write.

    def describe(self, case: Case) -> str:
        return f"Then {self.retry_in(case.disturbed[0], case, None)}."

    def advice(self, case: Case) -> Advice:
        return Advice(
            "the retry skipped a step because an earlier one was done, repeated a step, or lacked "
            "what only the failed try knew.",
            f"{DECIDE_FROM_WHAT_IS_STORED} ObjectRef.update alone is no cure, as it can fail too.",
            topic="retry",
        )

    def retry_in(self, run: Run, case: Case, wait: int | None) -> str | None:
        """Say how the program has tried again by a wait, or by the end. None if it has not.

        It has if a handler was run again, or a request repeated, more often than when undisturbed.
        """
        moment = -1 if wait is None else wait
        reruns, usual = run.reruns[moment].copy(), Counter[Hashable]()
        for other in case.undisturbed:
            reruns &= run.reruns[moment] - other.reruns[moment]
            usual |= self._counts(other.steps_reached_by(run), wait)
        if reruns:
            return f"kopf ran the handler {min(reruns)} again"
        sent = self._counts(run.steps, wait)
        for step in run.steps[len(run.steps_before) + 1 :]:
            what, content, *paths = self._ways_to_count(step)
            # A note of the failure goes to the same object too, but is other content and code.
            is_repeat = (sent[what] > usual[what] and sent[content] > 1) or any(
                sent[path] > max(1, usual[path]) for path in paths
            )
            is_poll = paths and paths[-1] in usual and _are_unrelated(step, case.write)
            if is_repeat and not is_poll:
                return f"the program repeated its {step.method} of {step.at}"
        return None

    def _counts(self, steps: list[Step], wait: int | None) -> Counter[Hashable]:
        return Counter(
            way
            for step in steps
            if (wait is None or step.wait <= wait)
            and not (step.is_watch or step.method == BY_THE_TEST)
            for way in self._ways_to_count(step)
        )

    def _ways_to_count(self, step: Step) -> list[Hashable]:
        """Return what a request asks for: alone, with its content, and with the lines that sent it.

        For a read, any number of the innermost lines will do, as a retry may have another caller.
        """
        what, depth = self._what(step), len(step.code)
        depths = range(1, depth + 1)[-1 if step.is_write else 0 :]
        return [what, (what, what[0] and step.content), *((what, step.code[:n]) for n in depths)]

    def _what(self, step: Step) -> tuple[Hashable, ...]:
        """Return what a request asks for. A name that is made up is another one in a retry."""
        kinds = {(s.key.manner, s.at.resource, s.has_generated_name) for s in (step, self.write)}
        is_alike = len(kinds) == 1
        return None if is_alike and not self.has_fixed_name else step.target, step.key.manner


def _are_unrelated(one: Step, other: Step) -> bool:
    """Tell whether two requests come through no common function, as a timer's and a handler's."""
    ours, theirs = ({(file, name) for file, _, name in step.code} for step in (one, other))
    return bool(ours and theirs) and ours.isdisjoint(theirs)


class _Failing(Intruder):
    def __init__(self, run: Run, failure: Failure) -> None:
        super().__init__(run)
        self._failure = failure

    def serve(self, step: Step, request: HttpRequest, send: Send) -> HttpResponse:
        if step.key == self._failure.write.key:
            response = self._failure.fail(step, request, send)
            if response.is_lost or response.code >= 500:
                self.run.note_disturbed(step)
                self.run.waiter.expect_retry()
            return response
        if self.run.was_disturbed and self._failure.is_return(step):
            self.run.waiter.note_retry()
        return send(request)
