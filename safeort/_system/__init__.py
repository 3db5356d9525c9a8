"""What differs between operating systems: descriptors, processes and the C library."""
