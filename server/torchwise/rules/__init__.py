"""One rule a file, in one package a group. See docs/contributing.md."""
