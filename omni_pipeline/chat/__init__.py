"""Turn-based chat, whichever model answers."""
