"""Find inputs, and write outputs safely: atomic writes, locks, tables and versioned documents."""
