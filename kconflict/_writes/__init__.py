"""Guarded writes to one object, through whichever client the user has."""
