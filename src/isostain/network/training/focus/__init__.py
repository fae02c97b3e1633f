"""Training of the network that detects out-of-focus tissue."""
