-- What a model has read on scanned pages and in pictures. It is slow to make, so it goes by a file's contents, and
-- outlasts a rename and the file's row in documents.
CREATE TABLE scanned_pages (
    scan TEXT NOT NULL,  -- a digest of the file
    page INTEGER NOT NULL,
    text TEXT,           -- NULL until it is read; empty if it cannot be
    PRIMARY KEY (scan, page)
);
CREATE INDEX unread_pages ON scanned_pages (scan, page) WHERE text IS NULL;
ALTER TABLE documents ADD COLUMN scan TEXT NOT NULL DEFAULT '';
CREATE INDEX documents_by_scan ON documents (scan) WHERE scan != '';
UPDATE documents SET stamp = '', digest = '' WHERE problem NOT NULL;

CREATE INDEX messages_with_photos ON messages (conversation)
WHERE role = 'user' AND json_extract(details, '$.images') NOT NULL;
CREATE INDEX descriptions ON messages (json_extract(details, '$.images[0]')) WHERE role = 'memo';

-- Photos that were sent to a blind model are described once there is one that sees. Whether it does is now said in
-- each prompt, and not stored with the message.
UPDATE messages SET details = json_set(details, '$.images', json((
    SELECT json_group_array(value) FROM json_each(messages.details, '$.files') WHERE value GLOB 'agents/*/media/*'
)))
WHERE role = 'user' AND context GLOB '*Sent a photo. You cannot see photos*'
AND json_extract(details, '$.files') GLOB '*agents/*/media/*';
UPDATE messages SET context = replace(context, '. You cannot see photos: never guess what it shows', '')
WHERE role = 'user' AND json_extract(details, '$.images') NOT NULL;
