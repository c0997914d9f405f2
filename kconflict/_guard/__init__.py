"""The guard around a custom reconcile loop."""
