"""Parsing of schedule times and computation of recurrences."""
