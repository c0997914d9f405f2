"""All that kconflict knows about each Kubernetes client, in one module per client.

`base` is the interface, and `registry` finds the client that a value comes from. No module here
imports its client before that is in use.
"""
