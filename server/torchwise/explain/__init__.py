"""The wording of hovers and inlay hints."""
