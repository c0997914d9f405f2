"""Downgrade the log records that only report a harmless conflict."""
