-- What the index holds of each file. The folders are the truth: these rows only save reading a file again.
CREATE TABLE documents (
    shelf         TEXT NOT NULL,     -- the folder, relative to agents/
    key           TEXT PRIMARY KEY,  -- random, so that the index holds no name and a rename is nothing to it
    name          TEXT NOT NULL,     -- the file, relative to the folder
    stamp         TEXT NOT NULL,     -- its size and times; empty until it has been read to its end
    digest        TEXT NOT NULL,     -- of the contents that were indexed
    parts         INTEGER NOT NULL,  -- the index holds it under '<key>.0' to '<key>.<parts - 1>'
    passages      INTEGER NOT NULL,
    problem       TEXT,
    source        TEXT,              -- where `pinyon ingest` copied it from, and what that held then
    source_digest TEXT
);
CREATE INDEX documents_by_shelf ON documents (shelf, name);
