"""Check that a conflict whose log record was downgraded gets its retry, and report it if not.

The follow-up sends no request. It only looks at what the process does by itself:

    traffic    sorts each request into a 409, a write, a read, a list or a deletion
    refusals   remembers recent 409s, to find the request that a log record is about
    callers    tells a retry from another write, by the user's code that sends it
    lists      remembers lists and watches, which may have led the process back to an object
    table      holds an entry (`followed`) for each object with a conflict that awaits its retry
    alarm      wakes the table at a deadline, and at exit
    report     logs what the table has found

A "run" is one execution of a kopf handler, a `reconciling` block or a function under
`retry_on_conflict`. To "settle" a conflict is to stop following it, with no report. A "moment" is
a number from `lists.MOMENTS`, which says in what order requests came. A 409 is "swallowed" if it
was neither logged nor retried, and failed no run. Only an object that is followed already has its
swallowed 409s tracked.
"""
