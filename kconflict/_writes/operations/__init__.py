"""What one attempt of each write does. These are coroutines, for sync and async clients alike."""
