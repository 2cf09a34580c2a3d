"""The WebSocket `/backend`, for the Demo's worker and our own page."""
