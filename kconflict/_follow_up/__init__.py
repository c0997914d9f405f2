"""Check that a conflict whose log line was downgraded gets its retry, and report it if not.

Each write that gets a 409 leaves one record, a `Refusal`, which `traffic` makes as the answer
passes the client's seam. Later requests update the record, and a write settles it only if it was
sent after the 409, belongs to the same work (`callers`) and can be the same edit (`edits`). A log
line that is downgraded marks the record as owed a report, which puts it into the `table`. It leaves
the table when it is settled, when its object is deleted, or when the run that it failed succeeds.
Otherwise it gets a `report` at its deadline: a WARNING if the process may have looked at the object
again (`lists`), and else an ERROR.
"""
