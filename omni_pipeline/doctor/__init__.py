"""The checks of `omni-pipeline doctor`. Whatever could abort or hang is tried in a child process."""
