"""One function as values and a control-flow graph, and the inquiries that ask about them."""
