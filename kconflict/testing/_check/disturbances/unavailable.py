"""A 503 refuses one write. Failing reads too would double the runs, and found nothing more."""

from kconflict.testing import _statuses
from kconflict.testing._check.case import Case
from kconflict.testing._check.disturbances.base import REPEAT_WITH
from kconflict.testing._check.disturbances.failure import Failure
from kconflict.testing._check.steps import Step
from kconflict.testing._http import HttpRequest, HttpResponse, Send


class Unavailable(Failure):
    def fits(self) -> bool:
        return True

    def fail(self, step: Step, request: HttpRequest, send: Send) -> HttpResponse:
        return _statuses.ordered_failure(503, request, step.at).response()

    def loses_write(self, case: Case) -> bool:
        # Which of several handlers makes the write, and so whether it is retried, can vary.
        is_left = any(r.was_disturbed and not self.retry_in(r, case, None) for r in case.disturbed)
        return is_left and bool(case.differences())

    def describe(self, case: Case) -> str:
        return f"The server was unavailable for this one write. {super().describe(case)}"

    def how_to_repeat(self, case: Case) -> str:
        return f"{REPEAT_WITH} fail_next({', '.join(['503', *self.aim(case, lambda *_: True)])})"
