"""Notebooks as files: list them, check their parameters, run and sweep them, and write their reports."""
