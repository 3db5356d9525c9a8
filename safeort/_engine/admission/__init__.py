"""The one road by which a model comes to serve on a device: probe, load, warm, verify and time.

The constructor, a swap, a restart, a fall back, a return and a forked child all take it. Each step
can be cancelled, and runs under `load_timeout`.
"""
