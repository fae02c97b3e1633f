"""Color spaces, stain vectors, Gaussian transport, and look-up tables with their constraints."""
