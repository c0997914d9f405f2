"""Send raw requests through whichever client the user has, and interpret their answers."""
