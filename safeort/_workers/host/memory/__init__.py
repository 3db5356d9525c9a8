"""What a host and a worker both hold: shared memory, and the record of the worker's table."""
