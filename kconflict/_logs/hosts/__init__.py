"""Where records come from: the stdlib, structlog and kopf."""
