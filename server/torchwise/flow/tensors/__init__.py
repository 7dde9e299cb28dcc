"""A tensor's shape, dtype, layout and meaning."""
