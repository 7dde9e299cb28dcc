"""Everything that touches the disk or another process: files, settings, the cache and jedi."""
