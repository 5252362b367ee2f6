"""Commands that compare convws with its peers, and its algorithms with one another."""
