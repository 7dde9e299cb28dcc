"""Losses given the wrong kind of input."""
