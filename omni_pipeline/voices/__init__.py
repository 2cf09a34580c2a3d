"""New voices for MiniCPM-o, each made from a few seconds of speech."""
