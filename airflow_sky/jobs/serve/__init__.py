"""Applies services and pools, follows their versions, and takes them down."""
