"""What a Module holds, runs and is set to."""
