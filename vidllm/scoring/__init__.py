"""Read answers, tell their kinds apart, and decide whether they are right."""
