"""Faster or leaner ways to compute `dot_product_attention`, and the choice among them."""
