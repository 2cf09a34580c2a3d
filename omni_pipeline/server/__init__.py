"""The server. `host.py` and `session.py` hold the engine and its one conversation; the rest put them on a wire."""
