"""The asv suite and the comparisons. docs/benchmarks.md says how to run them."""
