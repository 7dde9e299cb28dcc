"""The exact Python type of a value. Unlike a kind, it is never guessed from use, so a TypeError can rest on it."""
