"""Decode and encode image formats and their metadata."""
