"""Threads, queues, placement, epochs and the timeline. Nothing here knows a model or a file format."""
