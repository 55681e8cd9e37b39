"""The record types and queries of the database, with one module per table."""
