"""What a steering is, its files, and the hooks that apply it."""
