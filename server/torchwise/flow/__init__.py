"""Interprets each function once into values and steps, and derives facts from them on demand."""
