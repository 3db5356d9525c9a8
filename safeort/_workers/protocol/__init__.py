"""What a host and a worker say to each other. Both processes run this code."""
