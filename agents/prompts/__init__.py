"""The text that Pinyon writes for the model: typed prompt templates, quoting and token estimates."""
