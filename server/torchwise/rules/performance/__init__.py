"""Work that is slower than it need be, or timed wrongly."""
