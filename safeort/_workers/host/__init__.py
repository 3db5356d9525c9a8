"""The application's side of a worker. None of this runs in the worker itself."""
