"""A rival creates an object first, after the program has looked for it."""

from collections.abc import Mapping
from typing import NamedTuple

from kconflict.testing._check.case import Case
from kconflict.testing._check.disturbances.base import CREATE_WITH_A_REF, Advice, Disturbance
from kconflict.testing._check.intrusion import Intrusion, TimedRival, Timing
from kconflict.testing._check.run import Intruder, Run
from kconflict.testing._check.runner import Runner
from kconflict.testing._check.snapshot import ObjectName
from kconflict.testing._check.steps import BY_THE_TEST, Step
from kconflict.testing._http import HttpRequest, HttpResponse, Send
from kconflict.testing._kinds import CRDS


class CreatedFirst(Disturbance):
    """The run has to end as one in which the object is there from the start."""

    def fits(self) -> bool:
        target = self.write.target
        was_looked_for = any(
            step.is_read_of(target)
            # An edit can also tell the program that the object is absent.
            or (step.target == target and step.method in ("PUT", "PATCH") and step.status == 404)
            for step in self.earlier
        )
        return self.write.is_create and self.has_fixed_name and was_looked_for

    def start(self, run: Run) -> Intruder:
        return _CreatingRival(run, Intrusion(Timing.BEFORE, self.write.key, self.write.target))

    def add_controls(self, case: Case, runner: Runner) -> bool:
        """Add a run in which the object is created as early as it can be there.

        That is when its namespace, its CRD and its owner exist, and any old one has been deleted.
        """
        rival, target = case.disturbed[0].intruder, self.write.target
        assert isinstance(rival, _CreatingRival)
        assert rival.create
        containers = {
            ObjectName("namespaces", None, target.namespace or ""),
            ObjectName(CRDS, None, target.resource),
        }
        needed = [
            step.key
            for step in case.disturbed[0].steps_before
            if (step.method, step.target) == (BY_THE_TEST, target)
            or (step.created_uid and step.target in containers)
            or (step.created_uid and step.created_uid.encode() in rival.create.request.body)
        ]
        moment = Intrusion(Timing.WITHIN, needed[-1] if needed else None, target)
        case.rival_first = runner.run(lambda run: _CreatingRival(run, moment, rival.create))
        return runner.has_digested(case.rival_first)

    def describe(self, case: Case) -> str:
        return "A rival created the object first, after the program had looked for it."

    def advice(self, case: Case) -> Advice:
        return Advice(
            "the program counts on the object still being absent after it has looked.",
            f"{CREATE_WITH_A_REF}, or go on after AlreadyExists as if the object had been found.",
        )

    def how_to_repeat(self, case: Case) -> str:
        return (
            "To repeat it, `load` the object between the program's look and its create. The answer "
            f"alone comes from fail_next({', '.join(['409', *self.aim(case, lambda *_: True)])})"
        )


class _Create(NamedTuple):
    """A create that the program made, for the rival to make in the same run or a later one."""

    request: HttpRequest
    uids: Mapping[ObjectName, str]  # Those that objects had in that run, such as the owner.

    def with_uids(self, uids: Mapping[ObjectName, str]) -> HttpRequest:
        body = self.request.body
        for name in self.uids.keys() & uids.keys():
            body = body.replace(self.uids[name].encode(), uids[name].encode())
        return self.request._replace(body=body)


class _CreatingRival(TimedRival):
    """Sends `create`, or else the very request of its step."""

    def __init__(self, run: Run, plan: Intrusion, create: _Create | None = None) -> None:
        super().__init__(run, plan)
        self.create = create

    def serve(self, step: Step, request: HttpRequest, send: Send) -> HttpResponse:
        if step.key == self.plan.step:
            self.create = self.create or _Create(request, self._uids())
        return super().serve(step, request, send)

    def get_in(self, step: Step) -> bool:
        return self._send(ObjectName.of(step.at))

    def get_in_early(self) -> None:
        # A program that deletes and creates an object may have it there from the start anyway.
        is_there = self.run.reader.read(self.plan.target) is not None
        self.run.was_disturbed = is_there or self._send(self.plan.target)

    def is_retry(self, step: Step, status: int) -> bool:
        return step.target.resource == self.plan.target.resource  # A look finds it there.

    def _send(self, name: ObjectName) -> bool:
        assert self.create
        self.run.written.add(name)
        return self.run.backdoor.send(self.create.with_uids(self._uids())).whole().code == 201

    def _uids(self) -> dict[ObjectName, str]:
        return {one.target: one.created_uid for one in self.run.steps.copy() if one.created_uid}
