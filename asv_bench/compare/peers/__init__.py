"""convws against other libraries: `python -m compare.peers`."""
