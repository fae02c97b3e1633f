"""Nucleus segmentation methods."""
