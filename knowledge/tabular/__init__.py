"""SQL queries over the tables in files. Every module except `query_service` runs in a worker process."""
