"""The two DCGMM methods, and inference with their networks."""
