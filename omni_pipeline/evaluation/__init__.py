"""The challenge's accuracy suites. They use an engine through its public names alone."""
