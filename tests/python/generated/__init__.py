"""Calls drawn at random and judged against float64. docs/development.md says how to run them."""
