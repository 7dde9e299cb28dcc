"""Data and models on the wrong device."""
