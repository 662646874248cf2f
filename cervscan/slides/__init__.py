"""A file to RGB pixels at a wanted µm/px."""
