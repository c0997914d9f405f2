"""One attempt of each write. Written once, as coroutines, for sync and async clients alike."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from kconflict import _checks
from kconflict._errors import ObjectReplaced
from kconflict._json.diff import diff
from kconflict._json.encode import Json
from kconflict._recognise.classify import classify
from kconflict._recognise.client_errors import answer_of
from kconflict._recognise.kinds import ConflictKind
from kconflict._transport.exchange import Stored, code_of, is_absent
from kconflict._writes import ignored
from kconflict._writes.edit import call_back, edit, manifest
from kconflict._writes.result import Outcome
from kconflict._writes.session import Attempt, Ending, LostRace, Session

T = TypeVar("T")
Callback = Callable[[Any], Any]


def update(mutate: Callback, *, status: bool = False) -> Attempt:
    _checks.function("mutate", mutate)

    async def attempt(session: Session) -> Ending:
        if status and session.target.subresource != "status":
            _needs_whole_object(session)
        subresource = "status" if status else session.target.subresource
        return await _update(session, await session.read(), mutate, subresource)

    return attempt


def create_or_update(mutate: Callback, initial: object, *, pinned: bool) -> Attempt:
    _checks.function("mutate", mutate)

    async def attempt(session: Session) -> Ending:
        _needs_whole_object(session)
        # Also when the object exists, or a bad manifest would wait for the day it is needed.
        template = manifest(session.adapter, session.target, initial)
        if pinned:
            return await _update(session, await session.read(), mutate)
        session.unpin()
        stored = await _unless_gone(session, session.read())
        if stored is None:
            return await _create(session, template, mutate)
        try:
            return await _update(session, stored, mutate)
        except Exception as error:
            if _is_gone(session, error):
                raise LostRace(error) from None
            raise

    return attempt


def set_finalizer(finalizer: str, *, present: bool) -> Attempt:
    _checks.text("The finalizer", finalizer)

    async def change(session: Session) -> Ending:
        _needs_whole_object(session)
        stored = await session.read()
        old = stored.json["metadata"].get("finalizers") or []
        if (finalizer in old) == present:
            return Outcome.UNCHANGED, stored
        new = [*old, finalizer] if present else [other for other in old if other != finalizer]
        patch = [{"op": "add", "path": "/metadata/finalizers", "value": new}]
        return await _patch(session, stored, patch)

    return change if present else _gone_is_fine(change)


def delete(only_if: Callback | None) -> Attempt:
    if only_if is not None:
        _checks.function("only_if", only_if)

    async def attempt(session: Session) -> Ending:
        _needs_whole_object(session)
        adapter, target = session.adapter, session.target
        stored = await session.read()
        if only_if is not None:
            current = adapter.decode(stored.content)
            if not await call_back(adapter, target, "only_if", only_if, current):
                return Outcome.UNCHANGED, stored
        preconditions = {"uid": stored.uid, "resourceVersion": stored.version}
        answer = await session.request("DELETE", target.path(), {"preconditions": preconditions})
        # Some resources answer with a Status, others with the object even when it is gone.
        if "uid" not in answer.json["metadata"]:
            return Outcome.DELETED, stored
        return Outcome.DELETING if _is_held(answer.json) else Outcome.DELETED, answer

    return _gone_is_fine(attempt)


async def _update(
    session: Session, stored: Stored, mutate: Callback, subresource: str = ""
) -> Ending:
    target = session.target
    patch = diff(stored.json, await edit(session.adapter, target, stored, mutate))
    if not patch:
        return Outcome.UNCHANGED, stored
    if subresource:
        ignored.refuse_outside(subresource, patch, target)
    elif target.resource == "namespaces" and "spec" in ignored.sections(patch):
        raise ignored.namespace_spec(target)
    elif "status" in ignored.sections(patch) and await _has_status_subresource(session):
        raise ignored.status_needs_update_status(target)
    return await _patch(session, stored, patch, subresource)


async def _patch(
    session: Session, stored: Stored, patch: list[Json], subresource: str = ""
) -> Ending:
    target = session.target
    # A `test` operation would fail with the generic 422. This one fails with a 409.
    guard = {"op": "replace", "path": "/metadata/resourceVersion", "value": stored.version}
    try:
        written = await session.request("PATCH", target.path(subresource), [*patch, guard])
    except Exception as error:
        answer = answer_of(error)
        # A rival may have removed a path that the patch goes through.
        generic_422 = answer is not None and answer.code == 422 and not answer.causes
        # /status says "not found" both for a missing object and for a missing subresource.
        status_404 = subresource == "status" and code_of(error) == 404
        if not (generic_422 or status_404):
            raise
        failure = error
    else:
        ignored.warn_of_dropped(patch, stored.json, written, target)
        # Removing the last finalizer deletes the object without giving it a new version.
        finalizers = [one.json["metadata"].get("finalizers") for one in (stored, written)]
        moved = written.version != stored.version or finalizers[0] != finalizers[1]
        return Outcome.UPDATED if moved else Outcome.UNCHANGED, written
    current = await session.read()
    if status_404:
        raise ignored.no_status_subresource(target) from failure
    raise failure if current.version == stored.version else LostRace(failure)


async def _create(session: Session, template: Stored, mutate: Callback) -> Ending:
    target = session.target
    body = await edit(session.adapter, target, template, mutate)
    try:
        created = await session.request("POST", target.collection_path, body)
    except Exception as error:
        if _kind(error) is ConflictKind.ALREADY_EXISTS:
            raise LostRace(error) from None
        raise
    if body.get("status") and created.json.get("status") != body["status"]:
        ignored.warn("status", target)
    return Outcome.CREATED, created


async def _has_status_subresource(session: Session) -> bool:
    """False also where RBAC hides the answer. The write's result then shows what was ignored."""
    try:
        await session.request("GET", session.target.path("status"))
    except Exception as error:
        if code_of(error) in (403, 404):
            return False
        raise
    return True


def _gone_is_fine(attempt: Attempt) -> Attempt:
    async def tolerant(session: Session) -> Ending:
        return await _unless_gone(session, attempt(session)) or (Outcome.GONE, None)

    return tolerant


async def _unless_gone(session: Session, work: Awaitable[T]) -> T | None:
    try:
        return await work
    except Exception as error:
        if _is_gone(session, error):
            return None
        raise


def _is_gone(session: Session, error: Exception) -> bool:
    """Whether the pinned object is no more. A 404 from inside the user's code says nothing."""
    return error is session.failure and (
        isinstance(error, ObjectReplaced)
        or _kind(error) is ConflictKind.REPLACED
        or is_absent(error, session.target)
    )


def _kind(error: Exception) -> ConflictKind | None:
    conflict = classify(error)
    return conflict.kind if conflict else None


def _is_held(deleted: Json) -> bool:
    metadata = deleted["metadata"]
    is_namespace = deleted.get("kind") == "Namespace"
    return bool(
        metadata.get("finalizers")
        or metadata.get("deletionGracePeriodSeconds")
        or (is_namespace and deleted.get("spec", {}).get("finalizers"))
    )


def _needs_whole_object(session: Session) -> None:
    if subresource := session.target.subresource:
        raise TypeError(
            f"This ref reads /{subresource}, which only supports update(). Make another ref from "
            "the call that reads the object itself."
        )
