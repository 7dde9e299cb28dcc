"""What each operation and layer makes of its inputs' shapes and dtypes. `tests/shapes/` holds these against torch."""
