"""Reverse-mode differentiation from graph to graph. `_grad.py` is the core, and each `_rules_*.py` a table of rules."""
