"""The ways in which a write is disturbed. Each has a file, and a line in the list below."""

from kconflict.testing._check.disturbances.base import Disturbance
from kconflict.testing._check.disturbances.before_last_read import BeforeLastRead
from kconflict.testing._check.disturbances.created_first import CreatedFirst
from kconflict.testing._check.disturbances.label import Label
from kconflict.testing._check.disturbances.lost_answer import LostAnswer
from kconflict.testing._check.disturbances.same_fields import SameFields
from kconflict.testing._check.disturbances.unavailable import Unavailable
from kconflict.testing._check.disturbances.users_rival import UsersRival, UsersRivalBeforeLastRead

# Each write gets those that fit it, in this order.
DISTURBANCES: list[type[Disturbance]] = [
    Label,
    UsersRival,
    SameFields,
    BeforeLastRead,
    UsersRivalBeforeLastRead,
    CreatedFirst,
    LostAnswer,
    Unavailable,
]
