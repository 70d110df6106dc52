"""Finds any decoder's spec and weights in the reference's terms, from its structure and behaviour."""
