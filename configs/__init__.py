"""Shipped configs. Each file defines `get_config()`."""
