import gc
import traceback

from tests.support.private import stack


def test_no_collection_can_start_while_other_threads_frames_are_walked(monkeypatch):
    """One that does can crash Python 3.11, if such a thread ends meanwhile."""
    was_enabled = []

    def walk_stack(frame, walk=traceback.walk_stack):
        was_enabled.append(gc.isenabled())
        return walk(frame)

    monkeypatch.setattr(traceback, "walk_stack", walk_stack)
    assert stack.of_threads()
    assert (set(was_enabled), gc.isenabled()) == ({False}, True)
