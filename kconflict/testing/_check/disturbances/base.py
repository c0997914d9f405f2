"""What the check asks of each disturbance."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple, Self

from kconflict.testing._check.case import Case
from kconflict.testing._check.run import Intruder, Run
from kconflict.testing._check.runner import Runner
from kconflict.testing._check.steps import Step
from kconflict.testing._faults import Aim
from kconflict.testing._rival import Edit

USE_A_REF = "Make the write with ObjectRef.update"
CREATE_WITH_A_REF = "Use ObjectRef.create_if_absent, create_or_update or apply"
REPEAT_WITH = "To repeat it, call this before the scenario:"


class Advice(NamedTuple):
    """The likely cause of one kind of finding, and its cure."""

    cause: str
    cure: str
    topic: str = ""  # Advice on one topic can stand for each other.

    def is_like(self, other: "Advice") -> bool:
        return (self.topic or self) == (other.topic or other)


@dataclasses.dataclass
class Disturbance(ABC):
    """One way to disturb one write of the first run."""

    write: Step
    earlier: list[Step]  # The steps before it.
    has_fixed_name: bool  # False if the object has another name in each run.
    users_rival: Edit | None

    @abstractmethod
    def fits(self) -> bool:
        """Tell whether the write can be disturbed in this way."""

    @abstractmethod
    def start(self, run: Run) -> Intruder:
        """Return what acts in one disturbed run."""

    def is_suspect(self, case: Case) -> bool:
        """Tell whether the runs so far look like a finding."""
        return case.is_suspect()

    def add_controls(self, case: Case, runner: Runner) -> bool:
        """Add the runs that a suspect is compared with, beside the undisturbed ones.

        Return False if the program fails in them too. The check then goes on with `simpler`.
        """
        return True

    def waits_for_retry(self, case: Case) -> bool:
        """Tell whether more runs wait for a late retry. If none has come, that wastes time."""
        return case.disturbed[0].waiter.was_retried

    def loses_write(self, case: Case) -> bool:
        """Tell whether the closing note counts this write as lost, though that is no finding."""
        return False

    def simpler(self) -> list[Self]:
        return []

    @abstractmethod
    def describe(self, case: Case) -> str:
        """Say what was done to the write."""

    @abstractmethod
    def advice(self, case: Case) -> Advice: ...

    @abstractmethod
    def how_to_repeat(self, case: Case) -> str: ...

    def aim(self, case: Case, is_counted: Callable[[str, int], bool]) -> list[str]:
        """Return the keywords that aim a fault at the write.

        `is_counted` tells by an earlier write's method and status whether it counts for `skip`.
        """
        at = case.write.at
        resource = f"{at.plural}/{at.subresource}".rstrip("/")
        aim = Aim(resource, at.name if self.has_fixed_name else None)
        skip = sum(
            aim.matches(earlier) and is_counted(method, status)
            for method, earlier, status in case.disturbed[0].writes_before
        )
        return aim._replace(skip=skip).as_keywords()
