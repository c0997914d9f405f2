"""Tell which 409 an error is, whichever client raised it."""
