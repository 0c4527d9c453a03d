"""What happened in one run, and its versioned JSON. A record holds no opinions."""
