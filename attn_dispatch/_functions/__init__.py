"""Traces a user's score_mod and mask_mod into the text that _contract/expression.py defines."""
