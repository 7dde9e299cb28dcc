"""The language server. No analysis."""
