"""Walks a function's tree once, by direct dispatch, and records its values and control flow."""
