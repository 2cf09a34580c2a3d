"""The server. `host.py` lends the engine, `live.py` runs a conversation on it, and the folders are protocols."""
