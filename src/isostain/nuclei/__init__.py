"""Nuclei: pixel probabilities, instances, measurements and outlines."""
