//! What a config file means, and what is said about a wrong one.

use super::*;
use shardwire_base::placement::{ColoId, Distribution, ShardId};

const GOOD: &str = r#"[[users]]
name = "app"
password = "hunter2"

[[databases]]
name = "dbos"
shards = ["postgres://app:hunter2@db0/dbos", "postgres://app@db1/dbos"]
reference_tables = ["plans"]

[[sharded_tables]]
database = "dbos"
column = "shard_key"
data_type = "varchar"
"#;

fn parse(text: &str) -> Result<Config, String> {
    Config::parse(text, Path::new("/etc/router.toml")).map_err(|error| error.to_string())
}

fn url(text: &str) -> ShardUrl {
    ShardUrl::parse(text, Path::new("/etc")).unwrap()
}

#[test]
fn a_rule_without_a_colo_is_in_one_named_after_its_column() {
    let database = parse(GOOD).unwrap().databases.remove(0);
    assert_eq!(database.colos[0].name, "shard_key");
    let sharded = Distribution::Sharded { colo: ColoId(0), column: 1 };
    assert_eq!(database.rules.classify("public", "steps", ["id", "shard_key"]), Ok(sharded));
}

#[test]
fn a_byte_order_mark_and_crlf_change_nothing() {
    assert_eq!(parse(&format!("\u{feff}{}", GOOD.replace('\n', "\r\n"))).unwrap(), parse(GOOD).unwrap());
}

#[test]
fn a_postgres_colo_gets_a_multiple_of_its_shards_as_partitions() {
    let text = format!("{GOOD}[[colos]]\ndatabase = 'dbos'\nname = 'shard_key'\nhash = 'postgres'");
    let layout = parse(&text).unwrap().databases[0].colos[0].initial_layout(3).unwrap();
    assert_eq!((layout.partitions(), layout.owners()[4]), (4098, ShardId(1)));
}

#[test]
fn a_preset_is_the_rules_that_it_prints() {
    let with_preset = GOOD.replace("reference_tables = [\"plans\"]", "preset = 'dbos'\npreset_schema = 'my \"flows\"'");
    let mut database = parse(&with_preset).unwrap().databases.remove(0);
    let entries = database.preset.take().unwrap().entries;
    let tables = r#"reference_tables = ['my "flows".queues', 'my "flows".application_versions']"#;
    let spelled_out = GOOD.replace("reference_tables = [\"plans\"]", &format!("{tables}\n{entries}"));
    assert_eq!(database, parse(&spelled_out).unwrap().databases[0]);
}

#[test]
fn a_colo_entry_keeps_a_presets_hash_part_unless_it_gives_one() {
    for (line, expected) in
        [("partitions = 8", Some("^[0-9a-f-]{36}")), ("hash_part = '^a'", Some("^a")), ("hash_part = ''", None)]
    {
        let text = GOOD.replace("reference_tables", "preset = 'dbos'\nreference_tables");
        let config = parse(&format!("{text}[[colos]]\ndatabase = 'dbos'\nname = 'workflows'\n{line}")).unwrap();
        assert_eq!(config.databases[0].colos[0].hash_part.as_ref().map(|part| part.pattern()), expected);
    }
}

#[test]
fn errors_give_the_line_and_the_fix_but_no_password() {
    let cases = [
        ("password =", "pasword =", ":3: unknown setting `pasword`, expected one of `name`, `password`"),
        ("\"hunter2\"\n", "20202\n", ":3: expected a string; put it in quotes"),
        ("\"hunter2\"\n", "hunter2\n", ":3: "),
        ("password = \"hunter2\"", "", ":2: this user needs `password`"),
        ("password = \"hunter2\"", "password_env = 'SHARDWIRE_NOT_SET'", ":3: the variable \"SHARDWIRE_NOT_SET\""),
        ("name = \"app", "name =\u{a0}\"app", ":2: missing opening quote, expected `\"`; the line has a special space"),
        ("[[databases]]", "[databases]", ":5: this section can be repeated"),
        ("[\"postgres://app:hunter2@db0/dbos\", ", "\"postgres://app:hunter2@db0/dbos\" #", ":7: expected a list"),
        ("db1", "db0", ":7: db0:5432/dbos is listed twice"),
        (":hunter2@", ":hunter2/x@", ":7: this shard URL has an @ after a /"),
        (":hunter2@", ":x?hunter2=@", ":7: this shard URL has a port that is not a number"),
        ("db1/dbos", "db1/dbos?sslmode=yes", ":7: unknown sslmode; use one of disable"),
        ("reference_tables = [\"plans\"]", "pool_size = 0", ":8: expected a whole number from 1 to"),
        ("reference_tables = [\"plans\"]", "preset = 'dbs'", ":8: unknown value `dbs`, expected `dbos`"),
        ("reference_tables = [\"plans\"]", "preset_schema = 'x'", ":8: `preset_schema` needs a `preset`"),
        ("[\"plans\"]", "['dbos.notifications']\npreset = 'dbos'", ":9: this preset shards a table that is in"),
        (
            "\"varchar\"",
            "'text'\n[[colos]]\ndatabase='dbos'\nname='shard_key'\nhash_part='('",
            ":17: `hash_part` is not",
        ),
        (
            "reference_tables = [\"plans\"]",
            "auth_query = 'SELECT $1'",
            ":8: `auth_query` needs `postgres_roles = true`",
        ),
        ("reference_tables = [\"plans\"]", "shard_password_command = []", ":8: `shard_password_command` must list"),
        ("reference_tables = [\"plans\"]", "shard_password_command = 'echo hunter2'", ":8: expected a list"),
        ("password = \"hunter2\"", "certificate = true", ":2: this user has `certificate`, so [server] needs"),
        ("db1/dbos", "db1/dbos?sslmode=disable&channel_binding=require", ":7: channel_binding=require needs TLS"),
        ("database = \"dbos\"", "database = \"dbo\"", ":11: there is no [[databases]] entry named \"dbo\""),
        ("column =", "name = 'plans'\ncolumn =", ":13: this table is also in `reference_tables`"),
        ("varchar", "float", ":13: a shard key cannot have the type \"float\"; use varchar"),
        ("\"varchar\"", "'text'\n[[colos]]\ndatabase='dbos'\nname='shard_key'\nshards=[2]", ":17: `shards` must list"),
        ("[[users]]", "[server]\nlisten = '6432'\n[[users]]", ":2: expected an address with a port"),
        ("[[users]]", "[server]\ntls_required = true\n[[users]]", ":1: [server] has `tls_required` but no"),
    ];
    for (from, to, expected) in cases {
        let error = parse(&GOOD.replace(from, to)).unwrap_err();
        assert!(error.starts_with(&format!("/etc/router.toml{expected}")), "{to}: {error}");
        assert!(!error.contains("hunter2") && !error.contains("20202"), "{error}");
    }
    assert!(!format!("{:?}", parse(GOOD)).contains("hunter2"));
}

#[test]
fn a_password_file_is_found_beside_the_config_and_loses_its_line_end() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("password"), "from a file \r\n").unwrap();
    let text = GOOD.replace("password = \"hunter2\"", "password_file = 'password'");
    let config = Config::parse(&text, &folder.path().join("router.toml")).unwrap();
    assert_eq!(config.users[0].password, Some(Secret::new("from a file ")));
}

#[test]
fn urls_are_read_as_libpq_reads_them() {
    let several = url("postgresql://a%40b:p%2Fw@one,[::1]:6000/my%20db?sslmode=verify-ca&sslrootcert=ca.pem");
    assert_eq!(several.login, Login { role: "a@b".into(), password: Some(Password::text("p/w")) });
    let printed = "postgres://a%40b@one:5432,[::1]:6000/my%20db?sslmode=verify-ca&sslrootcert=/etc/ca.pem";
    assert_eq!(several.without_password(), printed);

    let socket = url("postgres:///app?host=/run/postgresql&port=5433&user=me");
    assert_eq!(socket.hosts[0].socket_path().unwrap(), Path::new("/run/postgresql/.s.PGSQL.5433"));
    assert_eq!(url(&socket.without_password()), socket);
    assert_eq!(url("postgres://me@host").database, "me");
}

#[test]
fn every_example_is_valid() {
    let examples = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../../config")).unwrap();
    let loaded: Vec<_> = examples.map(|entry| Config::load(entry.unwrap().path()).unwrap()).collect();
    assert!(loaded.len() >= 3);
}
