"""Read whole slides, and write pyramids."""
