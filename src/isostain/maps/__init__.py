"""Measured color mappings, ready to apply and to store."""
