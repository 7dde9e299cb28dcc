"""Forward passes that build a graph for nothing, and the code that can run without one."""
