"""A small cascade of trained models on the same runtime. It sees, listens and speaks, in English only."""
