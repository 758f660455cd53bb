"""Composite operators and the reference interpreter."""
