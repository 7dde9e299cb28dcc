"""The graph that autograd builds: its leaves, its nodes, what they save, and the passes that free them."""
