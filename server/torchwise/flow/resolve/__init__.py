"""What a name, call or attribute is, and where a value comes from and goes."""
