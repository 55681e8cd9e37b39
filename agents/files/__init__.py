"""The files that an agent can access: lookup by name, injection into the prompt, reading, editing and uploads."""
