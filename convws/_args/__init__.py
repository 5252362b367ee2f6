"""A call's settings and operands: reading them, checking them and describing them."""
