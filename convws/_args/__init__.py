"""A call's settings, dtypes and shapes: reading and checking them."""
