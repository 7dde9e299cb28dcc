"""The command line. No analysis."""
