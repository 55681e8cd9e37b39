"""Construction of the application's components. Each module builds one group from the groups before it."""
