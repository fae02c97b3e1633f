"""One job for each command: its validated options, and how it processes one input."""
