"""The operator's endpoints at `/admin`, and the probes."""
