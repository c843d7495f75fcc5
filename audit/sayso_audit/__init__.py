"""The log: events, their hash chain, its verifier and queries, and the state that commits with them."""
