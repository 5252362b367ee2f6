"""The public functions and layers: arguments in, arrays out."""
