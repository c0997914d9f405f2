"""One attempt of each write. Written once, as coroutines, for sync and async clients alike."""
