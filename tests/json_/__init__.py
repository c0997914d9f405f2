"""Tests of `kconflict._json`. The underscore keeps this folder from shadowing `json`."""
