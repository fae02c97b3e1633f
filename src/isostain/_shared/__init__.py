"""Type aliases, compiled kernels and thread pools that all packages use."""
