"""Loading and training sparse autoencoders."""
