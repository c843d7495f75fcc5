"""The HTTP listener that the doors share."""
