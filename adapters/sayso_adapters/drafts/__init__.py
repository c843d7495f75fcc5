"""Drafting contracts: from an OpenAPI document, from a server's tools, or from nothing."""
