"""Graphs that are kept, cut or used twice."""
