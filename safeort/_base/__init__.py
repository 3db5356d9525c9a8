"""Small tools that know nothing of models or sessions."""

VERSION = "0.3.0"
