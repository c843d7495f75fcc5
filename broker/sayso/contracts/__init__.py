"""Versioned, typed contracts for first-party tools: writing, loading, running and changing them."""
