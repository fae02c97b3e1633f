"""Normalize whole slides: to a pyramid file, on read, or as a lazy Dask array."""
