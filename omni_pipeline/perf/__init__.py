"""Writing and reading performance reports. Only the writers need more than the standard library."""
