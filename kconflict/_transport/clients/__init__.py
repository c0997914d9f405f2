"""One adapter for each client. Each module imports its client only once it is in use."""
