"""Downgrade the ERROR records that report nothing but a harmless conflict.

A record is harmless if stale conflicts, which a fresh read cures, explain all of its failure.
Whether the write is really retried is checked afterwards, by `_follow_up`. In doubt, a record keeps
its level. A record passes through these modules:

    integrations   catch it in the stdlib or in structlog, and apply the decision
    entry          puts it into one form for both libraries
    harmless       decides whether conflicts explain all of it, with the help of:
      evidence       collects its exceptions and texts
      quoting        finds an exception's text in a message
      fields         reads flags and counts, such as `will_retry=False`
    decide         counts the conflicts, hands them to `_follow_up`, and downgrades or escalates

`_recognise.chains` judges each exception, and `_kopf.lines` takes the place of `harmless` for
kopf's own lines.
"""
