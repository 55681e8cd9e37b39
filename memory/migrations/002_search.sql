-- A shelf is what one search may see: a folder, or an audience's messages with one agent.
CREATE TABLE shelves (
    id INTEGER PRIMARY KEY,
    name TEXT NOT NULL UNIQUE,
    -- Random, so that homes can share a Chroma server.
    collection TEXT NOT NULL DEFAULT ('pinyon-' || lower(hex(randomblob(12)))),
    passages INTEGER NOT NULL DEFAULT 0,
    length INTEGER NOT NULL DEFAULT 0,   -- of all its passages, in terms
    removals INTEGER NOT NULL DEFAULT 0  -- tells the worker to look for vectors to drop
);

CREATE TABLE passages (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    shelf INTEGER NOT NULL,
    key TEXT NOT NULL,
    length INTEGER NOT NULL,
    digest INTEGER NOT NULL,  -- a restored database gives old ids to new text
    place TEXT NOT NULL,
    text TEXT NOT NULL
);
CREATE INDEX passages_by_key ON passages (shelf, key, length);
CREATE INDEX passages_by_shelf ON passages (shelf, id, digest);

-- Each term starts with its shelf's id, so a search reads and counts only that shelf's postings.
-- The rowid is the passage's id * 1024 + its length, so that a posting is all that BM25 needs.
CREATE VIRTUAL TABLE words USING fts5 (terms, tokenize = 'ascii', columnsize = 0);
CREATE VIRTUAL TABLE postings USING fts5vocab (words, instance);
