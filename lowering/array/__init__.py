"""Passes from array IR to array IR."""
