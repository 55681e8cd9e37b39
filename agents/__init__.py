"""The agents: personas, the agent loop, prompt construction, tools, delegation and background work."""
