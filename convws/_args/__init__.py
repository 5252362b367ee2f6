"""A call's settings, dtypes and shapes: reading and checking them. No array comes here."""
