-- What agents have changed in files and wiki pages, for the turn's notice and its Undo.
CREATE TABLE edits (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    audience TEXT NOT NULL,
    agent TEXT NOT NULL,
    chat INTEGER NOT NULL,
    item INTEGER NOT NULL,      -- the inbox row whose turn made it
    name TEXT NOT NULL,
    fingerprint TEXT NOT NULL,  -- of the version that it made
    replaced INTEGER NOT NULL,  -- the number of the version before; 0 for a new file
    note INTEGER NOT NULL,      -- instead of those two, the line that write_note added
    change TEXT NOT NULL,       -- in words, until the notice is in the outbox
    notice INTEGER NOT NULL     -- the first edit of that notice; 0 until then
);
CREATE INDEX edits_by_notice ON edits (notice, item);

-- A stored file to send, named from the home.
ALTER TABLE outbox ADD COLUMN file TEXT NOT NULL DEFAULT '';
