"""Routers and heads, fitted to class statistics alone."""
