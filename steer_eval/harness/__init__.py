"""All that knows lm-eval's insides."""
