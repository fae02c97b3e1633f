"""The staining network of `dcgmm`, and the class network of `dcgmm-spatial`."""
