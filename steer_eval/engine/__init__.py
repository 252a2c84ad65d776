"""Many steerings on many requests, with shared work done once."""
