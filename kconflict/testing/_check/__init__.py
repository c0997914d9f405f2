"""`check_conflicts`: run a scenario with and without a conflict, and compare what it leaves."""
