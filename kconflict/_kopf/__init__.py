"""What kconflict knows of kopf's insides. Nothing here imports kopf.

    handlers   wraps kopf's call of a handler, to see which one runs and whether it succeeds
    lines      reads the lines in which kopf announces a retry

`kconflict.install()` uses both. `kconflict.kopf` adds the quick requeue on top of them.
"""
