"""`Normalizer`, its references and batches, and stain separation."""
