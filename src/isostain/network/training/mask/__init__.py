"""Train the network of `find_tissue`."""
