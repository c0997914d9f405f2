"""The order of the runs, and what is concluded from them."""

import time
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from kconflict import _checks
from kconflict._address import Address
from kconflict._json.encode import Json
from kconflict.testing._activity import Activity
from kconflict.testing._check.compare import Comparison, Difference, Objects
from kconflict.testing._check.findings import ConflictFinding
from kconflict.testing._check.line_up import Version
from kconflict.testing._check.noise import CRDS, RIVAL_LABEL
from kconflict.testing._check.run import ScenarioRun, ScenarioWrite, WriteKey, WriteKeys
from kconflict.testing._faults import Faults, check_rival
from kconflict.testing._http import Backdoor
from kconflict.testing._patches import merge
from kconflict.testing._rival import Edit, Rival, RivalEdit

_MOST_WRITES = 200
_CRD_CLEANUP = "customresourcecleanup.apiextensions.k8s.io"
_CRD_GOES_WITHIN = 10  # It never goes if one of its objects has a finalizer.
_SLOW = 3  # Progress is shown after this many seconds, and no more often.


class ServerParts(NamedTuple):
    """These are the parts of a test server that a check works with."""

    backdoor: Backdoor
    rival: Rival
    faults: Faults
    activity: Activity
    checkpoint: Callable[[], Callable[[], None]]  # Its result puts the server back as it is now.
    show_progress: Callable[[str], None]


class ConflictCheck:
    """This is one call of `check_conflicts`."""

    def __init__(
        self,
        server: ServerParts,
        scenario: Callable[[], object],
        edit: Edit | None,
        ignore: Iterable[str],
    ) -> None:
        _checks.function("scenario", scenario)
        check_rival(edit)
        self._server = server
        self._scenario = scenario
        self._edit = edit
        self._ignore = _checked_pointers(ignore)
        self._resources: dict[str, Address] = {}  # Some run has written to each of these.
        self._initial: Objects = {}  # They held these objects before any run.
        self._restore = server.checkpoint()
        self._planned = 0  # The first run made this many writes.
        self._refusals: list[int] = []  # If none of them went through, they got these codes.
        self._shown_at = time.monotonic()
        self.run: ScenarioRun | None = None  # This one is under way.
        self.checked: list[ScenarioWrite] = []
        self.findings: list[ConflictFinding] = []

    def execute(self) -> None:
        first = self._run_undisturbed()
        self._show("running the scenario a second time")
        second = self._run_undisturbed()
        fixed = {write.target for write in first.writes} & {write.target for write in second.writes}
        runs = list(self._run_for_each_write(first, second, fixed))
        # A run that the rival never got into shows, as the second does, what varies by itself.
        undisturbed = [second, *(run for run in runs if run.disturbed is None)]
        for run in runs:
            if write := run.disturbed:
                self.checked.append(write)
                found = [self._compare(first, other, run, write) for other in undisturbed]
                differences = [one for one in found[0] if all(one in each for each in found)]
                if run.error or differences:
                    is_fixed = write.target in fixed and write.target == str(write.at)
                    self.findings.append(ConflictFinding(write, run, differences, is_fixed))

    def failure(self) -> str | None:
        """The message for the test, unless all is well."""
        if self.findings:
            head = (
                f"A conflict changes the outcome for {len(self.findings)} of the "
                f"{len(self.checked)} writes that were checked."
            )
            described = (finding.describe(self._edit) for finding in self.findings)
            return "\n\n".join([head, *(f"{n}. {text}" for n, text in enumerate(described, 1))])
        if self._refusals:
            return (
                "No write was checked, as the server refused each one even without a rival, with "
                f"{' or '.join(map(str, self._refusals))}. `requests` lists them."
            )
        if self.checked:
            return None
        if self._planned:
            return (
                "No write was checked, as none came again when the scenario was run again. It has "
                "to do the same each time, so make its objects, caches and counters inside it."
            )
        return (
            "No write was checked: the scenario changed or deleted no object that exists. Creates, "
            "Events, Leases and `load` do not count. Check that the program talks to this server, "
            "and that the scenario waits for its work, as with `wait_until_quiet()`."
        )

    def _run_for_each_write(
        self, first: ScenarioRun, second: ScenarioRun, fixed: set[str]
    ) -> Iterator[ScenarioRun]:
        in_second = set(map(WriteKeys(fixed).next, second.writes))
        keyed = zip(map(WriteKeys(fixed).next, first.writes), first.writes, strict=True)
        planned = [(key, write) for key, write in keyed if write.found_its_object]
        self._planned = len(planned)
        if all(write.status >= 300 for _, write in planned):
            self._refusals = sorted({write.status for _, write in planned})
        for number, (key, write) in enumerate(planned, 1):
            what = f"write {number} of {self._planned}, {write.request.method} {write.at}"
            self._show(what)
            # What only one undisturbed run writes counts as noise, so its loss would not show.
            run = self._run_disturbed(key, WriteKeys(fixed)) if key in in_second else None
            if run is None or run.disturbed is None:
                self._server.show_progress(
                    f"check_conflicts: {what}, did not come again: unchecked"
                )
            if run:
                yield run

    def _run_undisturbed(self) -> ScenarioRun:
        run = self._run(lambda write: False)
        if (count := sum(write.found_its_object for write in run.writes)) > _MOST_WRITES:
            raise ValueError(
                f"The scenario makes {count} writes, and each needs a run of its own. "
                f"Split it into scenarios of at most {_MOST_WRITES} writes."
            )
        return run

    def _run_disturbed(self, key: WriteKey, keys: WriteKeys) -> ScenarioRun:
        return self._run(lambda write: keys.next(write) == key)

    def _run(self, is_wanted: Callable[[ScenarioWrite], bool]) -> ScenarioRun:
        server = self._server
        run = ScenarioRun(is_wanted, server.rival, self._edit or _label)
        with server.faults.set_aside():
            self.run = run
            try:
                run.execute(self._scenario)
                server.activity.wait_until_idle()
                self._let_deleted_crds_go(run)
                server.faults.raise_rival_error()
                if run.disturbed is None:
                    if run.error:
                        raise run.error
                    server.faults.assert_all_spent()
                self._resources = run.resources | self._resources
                run.objects = {name: self._list(at) for name, at in self._resources.items()}
            finally:
                self.run = None
                self._restore()
        for name in self._resources.keys() - self._initial.keys():
            self._initial[name] = self._list(self._resources[name])
        return run

    def _let_deleted_crds_go(self, run: ScenarioRun) -> None:
        """A real server deletes their objects afterwards, and would delete restored ones too."""
        deadline = time.monotonic() + _CRD_GOES_WITHIN
        while (at := run.resources.get(CRDS)) and time.monotonic() < deadline:
            if not any(_CRD_CLEANUP in c["metadata"].get("finalizers", ()) for c in self._list(at)):
                return
            time.sleep(0.02)

    def _list(self, at: Address) -> list[Json]:
        code, answer = self._server.backdoor.ask("GET", at._replace(namespace=None).collection_path)
        # Its CRD is not there, or it is a request such as a TokenReview, which is not stored.
        if code not in (200, 404, 405):
            raise RuntimeError(f"The server answered {code} to a list of {at.resource}.")
        items: list[Json] = answer.get("items") or []
        return items

    def _compare(
        self, first: ScenarioRun, second: ScenarioRun, run: ScenarioRun, write: ScenarioWrite
    ) -> list[Difference]:
        # A resource that a run has no list of was not written until a later run.
        versions = {
            Version.FIRST: self._initial | first.objects,
            Version.SECOND: self._initial | second.objects,
            Version.BEFORE_RIVAL: {},
            Version.AFTER_RIVAL: {},
            Version.INITIAL: _with_loads(self._initial, first.loads),
            Version.DISTURBED: dict(run.objects),
        }
        resource = write.at.resource
        if edit := run.rival_edit:
            left = [
                item for item in run.objects.get(resource, ()) if not _only_waits_for(edit, item)
            ]
            versions[Version.DISTURBED][resource] = left
            # An object that was deleted has taken the rival's edit with it, rightly.
            if any(_uid(item) == _uid(edit.after) for item in left):
                versions[Version.BEFORE_RIVAL] = {resource: [edit.before]}
                versions[Version.AFTER_RIVAL] = {resource: [edit.after]}
        was_replaced = write.request.method == "PUT" and write.status < 300
        return list(
            Comparison(versions, self._ignore, edit, was_replaced=was_replaced).differences()
        )

    def _show(self, what: str) -> None:
        if time.monotonic() - self._shown_at >= _SLOW:
            self._shown_at = time.monotonic()
            self._server.show_progress(f"check_conflicts: {what}")


def _label(item: Json) -> None:
    item["metadata"].setdefault("labels", {})[RIVAL_LABEL] = "yes"


def _uid(item: Json) -> object:
    return item["metadata"]["uid"]


def _only_waits_for(edit: RivalEdit, item: Json) -> bool:
    """Whether an object would be gone, but for a finalizer that the rival added."""
    before, after, left = (set(one["metadata"].get("finalizers", ())) for one in (*edit, item))
    return "deletionTimestamp" in item["metadata"] and bool(left) and left <= after - before


def _with_loads(objects: Objects, loads: list[tuple[Address, Json]]) -> Objects:
    """The objects as they would be if the program had written nothing."""
    by_name = {
        (resource, item["metadata"].get("namespace"), item["metadata"]["name"]): item
        for resource, items in objects.items()
        for item in items
    }
    for at, manifest in loads:
        key = (at.resource, at.namespace, at.name)
        place = {"metadata": {"namespace": at.namespace, "name": at.name}}
        by_name[key] = merge(merge(by_name.get(key), manifest), place)
    return {name: [v for key, v in by_name.items() if key[0] == name] for name in objects}


def _checked_pointers(ignore: Iterable[str]) -> tuple[str, ...]:
    if not isinstance(ignore, Iterable):
        raise TypeError(f"ignore takes a list of JSON pointers, not {type(ignore).__name__}.")
    pointers = (ignore,) if isinstance(ignore, str) else tuple(ignore)
    for pointer in pointers:
        _checks.text("Each pointer in ignore", pointer)
        if not pointer.startswith("/") or pointer.endswith("/") or pointer == "/*":
            raise ValueError(
                'ignore takes JSON pointers to fields, such as "/status/attempts" or '
                f'"/metadata/annotations/example.com~1seen"; got {pointer!r}.'
            )
    return pointers
