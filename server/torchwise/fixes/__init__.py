"""Edit builders that own parentheses, indentation, newline style and import aliases."""
