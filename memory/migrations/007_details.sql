-- A photo is named from the home, which may be restored elsewhere: agents/<agent>/media/<audience>/<name>.
-- An absolute path loses its leading folders, one by one, until those five parts are left.
UPDATE messages SET details = json_set(details, '$.images', json((
    WITH RECURSIVE tails (position, path) AS (
        SELECT key, value FROM json_each(messages.details, '$.images')
        UNION ALL
        SELECT position, substr(path, instr(path, '/') + 1) FROM tails WHERE path GLOB '*/*/*/*/*/*'
    )
    SELECT json_group_array(path) FROM (SELECT path FROM tails WHERE path NOT GLOB '*/*/*/*/*/*' ORDER BY position)
)))
WHERE json_extract(details, '$.images[0]') GLOB '/*';

-- An outside tool's result used to be told only by its being searchable.
UPDATE messages SET details = json_set(details, '$.outside', json('true')) WHERE role = 'tool' AND searchable;
