"""Shipped studies. Each file defines `get_config()`."""
