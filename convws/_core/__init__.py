"""Values and services that all the rest shares."""
