"""Faster or leaner ways to compute attention and matrix products, and the choice among them."""
