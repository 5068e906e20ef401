"""What takes over the process: output capture, signals and the watchdog. Only the command line uses it."""
