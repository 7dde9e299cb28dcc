"""Modules that lose layers, weights or their mode."""
