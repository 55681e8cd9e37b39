-- "<program>:<its id>", for a conversation with another assistant. It has no origin, since it can be resumed.
ALTER TABLE conversations ADD COLUMN imported TEXT;
CREATE INDEX imported_conversations ON conversations (imported);

-- The ids of imported messages that /forget has erased, so that a later export does not bring them back.
CREATE TABLE forgotten_imports (
    conversation INTEGER NOT NULL,
    source_id TEXT NOT NULL,
    PRIMARY KEY (conversation, source_id)
) WITHOUT ROWID;
CREATE TRIGGER import_forgotten AFTER DELETE ON messages WHEN old.source_id != ''
    BEGIN INSERT OR IGNORE INTO forgotten_imports VALUES (old.conversation, old.source_id); END;
