"""The microkernels: the innermost loops, which keep their accumulators in registers."""
