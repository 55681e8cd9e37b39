-- The stable id of each file that has been listed. AUTOINCREMENT prevents the reuse of an id.
CREATE TABLE file_ids (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    audience TEXT NOT NULL,          -- empty for a file in the agent's knowledge directory
    agent TEXT NOT NULL,
    name_digest TEXT NOT NULL,       -- a digest, so that an erased name is not stored here
    removal TEXT NOT NULL DEFAULT '' -- the tag in the names of a removed file's versions, or empty
);
CREATE INDEX file_ids_by_name ON file_ids (audience, agent, name_digest);

-- File moves that a transaction has committed, until they have been applied.
CREATE TABLE file_journal (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    moves JSON_TEXT NOT NULL
);

-- A duplicate note's line was already on the page, so undoing the note keeps the line.
ALTER TABLE notes ADD COLUMN is_duplicate INTEGER NOT NULL DEFAULT 0;
UPDATE notes SET is_duplicate = 1 WHERE id NOT IN (SELECT min(id) FROM notes GROUP BY audience, agent, page, line);
