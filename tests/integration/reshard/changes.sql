UPDATE parents SET plan = 2 WHERE id % 2 = 0;
DELETE FROM parents WHERE id % 7 = 0;
INSERT INTO parents (shard_key, plan) VALUES ('new', 2);
UPDATE parents SET id = DEFAULT WHERE shard_key = 'new';
UPDATE "Odd Schema"."child ""rows""" SET n = n + 100;
UPDATE "Odd Schema"."child ""rows""" SET name = 'Other' WHERE n % 3 = 0;
-- New keys, which belong to other targets, with large values that the change does not carry.
UPDATE "Odd Schema"."child ""rows""" SET shard_key = 'moved' || n, parent = NULL WHERE n % 4 = 0;
DELETE FROM keyless WHERE ctid = (SELECT min(ctid) FROM keyless WHERE shard_key = 'k7');
UPDATE keyless SET at = '2020-01-02 03:04:05.678+09', doc = '[ ]' WHERE amount::text = '1.0';
UPDATE events SET day = day + 30;
UPDATE plans SET label = label || '!';
DELETE FROM settings WHERE id = 1;
INSERT INTO settings (value) VALUES (E'back\\slash');
TRUNCATE scratch;
INSERT INTO scratch VALUES ('after');
