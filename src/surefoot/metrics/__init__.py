"""Outcomes -> tallies -> numbers with intervals."""
