"""Annotated images, from each annotation format, as one type."""
