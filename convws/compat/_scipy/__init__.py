"""The implementation of `convws.compat.scipy`."""
