"""What each torch function, method and layer does to a value."""
