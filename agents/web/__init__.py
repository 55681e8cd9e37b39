"""Web page fetching and web search, which the owner must enable."""
