"""One run of a scenario: which writes it makes, and the rival getting in before one of them."""

import asyncio
import base64
import dataclasses
import threading
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from kconflict._address import Address
from kconflict._clients.registry import is_pending
from kconflict._json.encode import Json
from kconflict.testing._activity import is_routine
from kconflict.testing._check.compare import Objects
from kconflict.testing._check.noise import without_times
from kconflict.testing._http import HttpRequest
from kconflict.testing._patches import merge
from kconflict.testing._rival import Edit, Rival, RivalEdit

_RETRY_WITHIN = 5  # A program has this many seconds to repeat the write that was refused.


@dataclasses.dataclass(eq=False)
class ScenarioWrite:
    """This is a request that would change or delete one object."""

    request: HttpRequest
    at: Address
    status: int = 0  # This is the code of its answer, once it has one.

    @property
    def found_its_object(self) -> bool:
        """The answer tells, which saves a read before every write."""
        return self.status not in (201, 404)

    @property
    def target(self) -> str:
        """Which object it is for, in words that do not depend on the time."""
        return without_times(str(self.at))


class WriteKey(NamedTuple):
    """A key names a write in such a way that the same write can be found in another run."""

    target: str
    manner: tuple[str, ...]  # This is the method, the subresource and the type of the body.
    earlier: int  # This many such writes came before it.


class WriteKeys:
    """This gives the writes of one run their keys, in turn.

    An object that is not among `fixed_targets` has a new name in each run, so it is numbered.
    """

    def __init__(self, fixed_targets: set[str]) -> None:
        self._fixed_targets = fixed_targets
        self._numbered: dict[str, dict[str, int]] = {}  # The numbers go by resource and target.
        self._seen: Counter[object] = Counter()

    def next(self, write: ScenarioWrite) -> WriteKey:
        target = write.target
        if target not in self._fixed_targets:
            numbers = self._numbered.setdefault(write.at.resource, {})
            target = f"{write.at.resource} #{numbers.setdefault(target, len(numbers))}"
        request = write.request
        manner = (request.method, write.at.subresource, request.headers.get_content_type())
        self._seen[target, manner] += 1
        return WriteKey(target, manner, self._seen[target, manner] - 1)


class ScenarioRun:
    """This is the record of one run, which the server's threads fill in while it lasts.

    The rival makes its `edit` before the first write for which `is_wanted` is true.
    """

    def __init__(
        self, is_wanted: Callable[[ScenarioWrite], bool], rival: Rival, edit: Edit
    ) -> None:
        self._is_wanted = is_wanted
        self._rival = rival
        self._edit = edit
        self._lock = threading.Lock()
        self._retried = threading.Event()
        self._retry_due: float | None = None  # This is set once the disturbed write is refused.
        self.writes: list[ScenarioWrite] = []
        self.disturbed: ScenarioWrite | None = None  # The rival got in before this write.
        self.rival_edit: RivalEdit | None = None
        self.loads: list[tuple[Address, Json]] = []  # The scenario loaded these manifests.
        self.resources: dict[str, Address] = {}  # This has an address in each written resource.
        self.error: BaseException | None = None  # The scenario raised this.
        self.objects: Objects = {}  # The run left these.

    def execute(self, scenario: Callable[[], object]) -> None:
        try:
            result: Any = scenario()
            if is_pending(result):
                _await(result)
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # pytest.fail() and sys.exit() raise no Exception.
            self.error = error

    def before_write(self, request: HttpRequest, at: Address) -> None:
        if is_routine(at.resource):
            return
        write = ScenarioWrite(request, at)
        with self._lock:
            self.writes.append(write)
            if self.disturbed or not self._is_wanted(write) or not self._rival.finds(at):
                return
            self.disturbed = write
        self.rival_edit = self._rival.write(at, self._edit)

    def note_answer(self, request: HttpRequest, at: Address, status: int) -> None:
        with self._lock:
            if status < 300:
                self._note_resource(at)
            for write in reversed(self.writes):
                if write.request is request:
                    write.status = status
                    break
            if not self.disturbed or self.disturbed.at != at:
                return
            if status >= 300 and request is self.disturbed.request:
                self._retry_due = time.monotonic() + _RETRY_WITHIN
            elif status < 300 and self._retry_due:
                self._retried.set()

    def wait_for_late_retry(self) -> bool:
        """Whether one came. A program that backs off is quiet for a while, and yet not done."""
        if self._retry_due is None or self._retried.is_set():
            return False
        return self._retried.wait(self._retry_due - time.monotonic())

    def note_load(self, at: Address, manifest: Json) -> None:
        if at.resource == "secrets":
            manifest = _as_stored(manifest)
        with self._lock:
            self._note_resource(at)
            self.loads.append((at, manifest))
            if self.disturbed and self.rival_edit and self.disturbed.at.identity == at.identity:
                # What the test itself overwrites is no longer the rival's to lose.
                self.rival_edit = RivalEdit(*(merge(item, manifest) for item in self.rival_edit))

    def _note_resource(self, at: Address) -> None:
        if not is_routine(at.resource):
            self.resources.setdefault(at.resource, at)


def _as_stored(secret: Json) -> Json:
    """The server moves a Secret's `stringData` into its `data`."""
    data = {
        key: base64.b64encode(text.encode()).decode()
        for key, text in (secret.get("stringData") or {}).items()
        if isinstance(text, str)
    }
    return merge(secret, {"stringData": None, "data": data}) if data else secret


def _await(awaitable: Awaitable[object]) -> None:
    """In a loop of its own, so that no task outlives the run."""

    async def wait() -> None:
        await awaitable

    def run() -> None:
        # With a factory, the thread's current loop stays what it was.
        with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
            runner.run(wait())

    if _has_running_loop():  # An async test has one.
        with ThreadPoolExecutor(1) as pool:
            pool.submit(run).result()
    else:
        run()


def _has_running_loop() -> bool:
    try:
        return bool(asyncio.get_running_loop())
    except RuntimeError:
        return False
