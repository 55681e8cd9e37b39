"""The storage layer of /forget: planning an erasure and applying it to the database."""
