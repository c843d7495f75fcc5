"""All that faces outward: doors, targets, telemetry and the command line. `wiring` joins them."""
