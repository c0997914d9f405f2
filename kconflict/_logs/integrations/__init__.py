"""Hook into the stdlib and structlog, and hand their ERROR records to a `DowngradePolicy`."""
