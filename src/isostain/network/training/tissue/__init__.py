"""The screening network, which finds the white point, tissue, artifacts and the stain type."""
