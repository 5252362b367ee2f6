"""The CPU back end: a package for each algorithm, and the kernels and schedules they share."""
