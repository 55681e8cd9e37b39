-- Up to version 0.2.0, a scrub could leave erased terms in the full-text index, and so in the automatic backups.
-- Incrementing 'unscrubbed' schedules one more scrub. Version 0.2.0 creates that key when an erasure ends. Earlier
-- versions do not, but their erasures count as removals on the message shelves.
INSERT OR IGNORE INTO state SELECT 'unscrubbed', '0' FROM shelves WHERE name GLOB '/messages/*' AND removals > 0;
UPDATE state SET value = CAST(value + 1 AS TEXT) WHERE key = 'unscrubbed';
