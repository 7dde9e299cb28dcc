"""What each release has deprecated or removed."""
