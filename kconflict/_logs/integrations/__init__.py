"""One module for each logging library. Each hands its records to a `DowngradePolicy`."""
