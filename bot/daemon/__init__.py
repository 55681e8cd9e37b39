"""The long-running process, with its periodic maintenance, its watchdog and its crash-loop backoff."""
