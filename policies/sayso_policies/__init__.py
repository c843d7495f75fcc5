"""The values that a call is made of, and the pure decisions on them. No I/O and no clock."""
