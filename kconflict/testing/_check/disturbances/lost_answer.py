"""A create is stored, and its answer is lost."""

from collections.abc import Callable

from kconflict.testing._check.case import Case
from kconflict.testing._check.disturbances.base import (
    CREATE_WITH_A_REF,
    REPEAT_WITH,
    Advice,
    Disturbance,
)
from kconflict.testing._check.run import Intruder, Run
from kconflict.testing._check.steps import Step
from kconflict.testing._http import HttpRequest, HttpResponse

_OWN_CREATE = Advice(
    "the program tried again, and met AlreadyExists for the object that it had created itself.",
    f"{CREATE_WITH_A_REF}, or take AlreadyExists for a success.",
)
_SECOND_OBJECT = Advice(
    "the program tried again, and created a second object, as generateName or the program itself "
    "makes up a new name each time.",
    "Give the object a name that is the same each time, such as its owner's, and create it with "
    "ObjectRef.create_if_absent.",
)


class LostAnswer(Disturbance):
    def fits(self) -> bool:
        return self.write.is_create

    def start(self, run: Run) -> Intruder:
        return _LosesAnswer(run, self.write)

    def is_suspect(self, case: Case) -> bool:
        # A program that reports the failure of its create, and stops, is sound.
        usual = case.undisturbed[0]
        return all(self._created_again(run, usual) for run in case.disturbed) and case.is_suspect()

    def _created_again(self, run: Run, undisturbed: Run) -> bool:
        """Tell whether a run has sent the trial's create more often than an undisturbed run does.

        A name that is made up is another in the retry, so then all such creates count.
        """
        write = self.write

        def is_the_create(step: Step) -> bool:
            if self.has_fixed_name:
                return step.target == write.target
            return step.at.resource == write.at.resource and (
                step.has_generated_name == write.has_generated_name
            )

        sent, usual = (
            sum(step.key.manner == write.key.manner and is_the_create(step) for step in one.steps)
            for one in (run, undisturbed)
        )
        return sent > usual

    def describe(self, case: Case) -> str:
        return "The object was stored, but the answer was lost."

    def advice(self, case: Case) -> Advice:
        return _OWN_CREATE if self.has_fixed_name else _SECOND_OBJECT

    def how_to_repeat(self, case: Case) -> str:
        aim = self.aim(case, lambda _, status: status < 300)
        return f"{REPEAT_WITH} lose_next_response({', '.join(aim)})"


class _LosesAnswer(Intruder):
    def __init__(self, run: Run, write: Step) -> None:
        super().__init__(run)
        self._write = write

    def serve(
        self, step: Step, request: HttpRequest, send: Callable[[], HttpResponse]
    ) -> HttpResponse:
        response = send()
        if step.key == self._write.key and step.is_create:
            self.run.note_disturbed(step)
            self.run.waiter.expect_retry()
            return response._replace(is_lost=True)
        if self.run.was_disturbed and step.target.resource == self._write.target.resource:
            self.run.waiter.note_retry()  # A look is enough to find the object there.
        return response
