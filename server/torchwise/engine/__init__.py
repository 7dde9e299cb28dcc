"""Checks, fixes and explains a snapshot of a project, and returns plain data."""
