"""convws against other libraries: `python -m benchmarks.peers`."""
