"""`tune`: tries queue depths, thread counts and placements on this host, one change at a time."""
