"""Under which conditions code runs, in what order, and how often."""
