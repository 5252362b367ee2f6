"""`scipy.ndimage`'s linear filters: `functions` reads the settings, and `arrays` the operands."""
