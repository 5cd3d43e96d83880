-- A cascade across shards runs when its statement ends.

-- test: so a trigger cannot give a new child to a parent that it has deleted and made again [schema, refused]
CREATE TABLE lists (id int PRIMARY KEY, shop_id bigint NOT NULL);
CREATE TABLE entries (shop_id bigint NOT NULL, p int REFERENCES lists ON DELETE CASCADE);
CREATE TABLE resets (shop_id bigint NOT NULL);
CREATE FUNCTION reset_list() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN DELETE FROM lists WHERE shop_id = NEW.shop_id; INSERT INTO lists VALUES (1, NEW.shop_id); INSERT INTO entries VALUES (NEW.shop_id, 1); RETURN NEW; END $$;
CREATE TRIGGER reset_list AFTER INSERT ON resets FOR EACH ROW EXECUTE FUNCTION reset_list();
INSERT INTO resets VALUES (1);
INSERT INTO resets VALUES (1);
