"""A create is stored, and its answer is lost."""

from kconflict.testing._check.case import Case
from kconflict.testing._check.compare import Fate
from kconflict.testing._check.disturbances.base import CREATE_WITH_A_REF, REPEAT_WITH, Advice
from kconflict.testing._check.disturbances.failure import DECIDE_FROM_WHAT_IS_STORED, Failure
from kconflict.testing._check.steps import Step
from kconflict.testing._http import HttpRequest, HttpResponse, Send

_OWN_CREATE = Advice(
    "the program tried again, and met AlreadyExists for the object that it had created itself.",
    f"{CREATE_WITH_A_REF}, or take AlreadyExists for a success. {DECIDE_FROM_WHAT_IS_STORED}",
    topic="retry",
)
_SECOND_OBJECT = Advice(
    "the program tried again, and created a second object, as generateName or the program itself "
    "makes up a new name each time.",
    "Give the object a name that is the same each time, such as its owner's, and create it with "
    "ObjectRef.create_if_absent.",
)


class LostAnswer(Failure):
    def fits(self) -> bool:
        return self.write.is_create

    def fail(self, step: Step, request: HttpRequest, send: Send) -> HttpResponse:
        return send(request)._replace(is_lost=step.is_create)

    def is_return(self, step: Step) -> bool:
        return step.target.resource == self.write.target.resource  # A look finds the object there.

    def describe(self, case: Case) -> str:
        return f"The object was stored, but the answer was lost. {super().describe(case)}"

    def advice(self, case: Case) -> Advice:
        run = case.disturbed[0]
        later = run.steps[len(run.steps_before) :]
        if any(step.is_write_to(self.write.target) and step.status == 409 for step in later):
            return _OWN_CREATE
        has_extra = any(one.fate is Fate.EXTRA for one in case.differences())
        return _SECOND_OBJECT if has_extra and not self.has_fixed_name else super().advice(case)

    def how_to_repeat(self, case: Case) -> str:
        aim = self.aim(case, lambda _, status: status < 300)
        return f"{REPEAT_WITH} lose_next_response({', '.join(aim)})"
