"""Writes a run's files: the speech, the transcript, the report and the trace."""
