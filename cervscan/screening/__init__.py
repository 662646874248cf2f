"""Plan windows, scan them, merge the boxes and judge the slide."""
