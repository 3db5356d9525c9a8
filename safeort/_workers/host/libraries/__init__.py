"""Libraries that are imported in a worker, and used from the application through proxies."""
