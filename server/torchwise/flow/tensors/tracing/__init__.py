"""Traces shapes and dtypes by running the program on abstract values. Nothing of the user's is executed.

Unlike the other facts, this goes forward, since layers are built in loops and lists. Start at `runs.py`.
"""
