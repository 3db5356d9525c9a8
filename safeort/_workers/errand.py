"""Errors that were pickled by version 0.2 name this class, so it must stay at this path."""

_Described = dict
