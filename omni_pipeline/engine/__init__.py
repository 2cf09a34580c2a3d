"""A loaded model and the conversations that it holds: the public classes."""
