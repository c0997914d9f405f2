"""The faults that a test has ordered, and which write gets which."""

import dataclasses
import inspect
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, Self

from kconflict import _validate
from kconflict._address import Address
from kconflict.testing import _statuses
from kconflict.testing._http import HttpRequest, HttpResponse, Send
from kconflict.testing._rival import Edit, Rival


class Aim(NamedTuple):
    """Says which writes a fault is for. A part that is None matches any write."""

    resource: str | None  # A plural, perhaps with its group and a subresource.
    name: str | None
    skip: int = 0  # How many matching writes are let pass first.

    def checked(self, argument: str = "resource") -> Self:
        if self.resource is not None:
            _validate.text(argument, self.resource)
            if not re.fullmatch(r"[a-z0-9.-]+(/[a-z]+)?", self.resource):
                raise ValueError(
                    f'{argument} must be a plural in lower case, such as "deployments", '
                    f'"deployments.apps" or "deployments/status"; got {self.resource!r}.'
                )
        if self.name is not None:
            _validate.text("name", self.name)
            if "/" in self.name:
                raise ValueError("name must be the object's name alone, without its namespace.")
        _validate.count("skip", self.skip, least=0)
        return self

    def matches(self, at: Address) -> bool:
        resource, _, subresource = (self.resource or "").partition("/")
        return (
            resource in ("", at.plural, at.resource)
            and subresource in ("", at.subresource)
            and self.name in (None, at.name)
        )

    def as_keywords(self) -> list[str]:
        """Return the aim as the keywords that a test would write."""
        given = {key: value for key, value in self._asdict().items() if value}
        return [f'{k}="{v}"' if isinstance(v, str) else f"{k}={v}" for k, v in given.items()]


@dataclasses.dataclass(eq=False)
class _Order:
    """One call of `conflict_next`, `fail_next` or `lose_next_response`."""

    call: str  # The name of that method.
    aim: Aim
    times: int = 1  # How many writes have yet to get the fault.
    status: int = 0  # The code of a failure.
    edit: Edit | None = None  # The edit of a conflict's rival.
    matched: int = 0  # How many writes have matched the aim so far.

    def __str__(self) -> str:
        first = [str(self.status)] if self.status else []
        left = f", for {self.times} more writes" if self.times > 1 else ""
        return f"{self.call}({', '.join(first + self.aim.as_keywords())}){left}"


class Faults:
    """Stands between the clients and the server, and gives each write its faults."""

    def __init__(self, rival: Rival) -> None:
        self._rival = rival
        self._lock = threading.Lock()
        self._orders: list[_Order] = []
        self._rival_errors: list[BaseException] = []

    def order_conflicts(self, count: int, edit: Edit | None, aim: Aim) -> None:
        _validate.count("count", count, least=0)
        check_rival(edit)
        order = _Order("conflict_next", aim.checked(), times=count, edit=edit)
        with self._lock:
            others = [one for one in self._orders if one.call != order.call]
            self._orders = [*others, order] if count else others

    def order_failure(self, status: int, aim: Aim) -> None:
        _validate.count("status", status, least=400)
        if status > 599:
            raise ValueError(f"status must be at most 599; got {status}.")
        with self._lock:
            self._orders.append(_Order("fail_next", aim.checked(), status=int(status)))

    def order_loss(self, aim: Aim) -> None:
        with self._lock:
            self._orders.append(_Order("lose_next_response", aim.checked()))

    def raise_rival_error(self) -> None:
        """Raise what a rival has raised since the last call, if anything."""
        errors, self._rival_errors = self._rival_errors, []
        if errors:
            raise errors[0]

    def assert_all_spent(self) -> None:
        __tracebackhide__ = True
        if self._orders:
            raise AssertionError(
                f"No write met {' and '.join(map(str, self._orders))}, so that fault is unspent "
                "and proved nothing. Check that `resource` is a plural, that `name` and `skip` are "
                "right, and that the write is made before the end. conflict_next(0) cancels "
                "conflicts that are left over on purpose."
            )

    @contextmanager
    def set_aside(self) -> Iterator[None]:
        """Put the present orders aside for a block. Orders that the block leaves are dropped."""
        with self._lock:
            earlier, self._orders = self._orders, []
        try:
            yield
        finally:
            with self._lock:
                self._orders = earlier

    def serve(self, request: HttpRequest, at: Address, send: Send) -> HttpResponse:
        """Give a write the faults that are due, and pass it on to `send` unless one stops it."""
        named = at._replace(name=at.name or request.name_in_body)
        if order := self._take("fail_next", named):
            return _statuses.ordered_failure(order.status, request, at).response()
        try:
            self._let_rival_in(request, at)
        except BaseException as error:  # pytest.fail() raises no Exception.
            self._rival_errors.append(error)
            why = f"the test's rival raised {type(error).__name__}; the server raises it at its end"
            return _statuses.bad_request(why).response()
        response = send(request)
        if response.code < 300 and self._take("lose_next_response", named):
            return response.whole()._replace(is_lost=True)
        return response

    def _let_rival_in(self, request: HttpRequest, at: Address) -> None:
        if request.method == "POST" or not at.name:
            return
        is_ordered = any(one.call == "conflict_next" for one in self._orders)
        if is_ordered and self._rival.read(at) and (order := self._take("conflict_next", at)):
            self._rival.write(at, order.edit)

    def _take(self, call: str, at: Address) -> _Order | None:
        """Take the oldest order that is due. The write counts for every order that it matches."""
        with self._lock:
            matching = [one for one in self._orders if one.call == call and one.aim.matches(at)]
            for one in matching:
                one.matched += 1
            order = next((one for one in matching if one.matched > one.aim.skip), None)
            if order:
                order.times -= 1
                self._orders = [one for one in self._orders if one.times]
            return order


def check_rival(edit: Edit | None) -> None:
    if edit is not None:
        _validate.function("rival", edit)
    if inspect.iscoroutinefunction(edit):
        raise TypeError("rival runs in a thread of the server, so it must be a plain def.")
