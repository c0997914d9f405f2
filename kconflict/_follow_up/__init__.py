"""Watch whether a downgraded conflict is retried, and report it if not."""
