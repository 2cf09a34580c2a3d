"""A small cascade of trained models on the same runtime. It is blind and English-only."""
