"""Encode, compare and merge JSON documents. No I/O."""
