"""Background extraction of profile facts and working summaries from conversations."""
