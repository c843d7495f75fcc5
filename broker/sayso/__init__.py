"""Sayso's core: the pipeline, the catalog, sessions and config. It knows no wire format."""

__version__ = "0.1.0"
