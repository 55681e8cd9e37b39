"""Work that runs while no user waits: conversation maintenance, erasure and purging."""
