"""Import of history from other programs into the owner's memory.

The CLI process parses the source (`sources` and one module per program) and sends the records to the host process,
which stores them (`writer`).
"""
