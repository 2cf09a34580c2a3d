"""Reads a run's files and says where its time went. It uses the standard library alone, to run from a bare clone."""
