"""Decoding, positions, edits, notebooks and magics. Knows nothing of Python syntax trees."""
