"""File, text, process and task utilities. This package imports no other package of Pinyon."""
