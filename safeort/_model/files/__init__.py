"""A model's files: reading them, copying them, and laying the copy out again."""
