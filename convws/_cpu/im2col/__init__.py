"""Classic im2col: the column matrix of a batch tile is built, and multiplied by the weights."""
