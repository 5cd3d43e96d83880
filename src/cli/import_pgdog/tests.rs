//! Tests of converting PgDog's files to a config.

use super::*;
use shardwire_base::placement::HashFunction;

const SHARDS: &str = r#"
    [[databases]]
    name = "prod"
    host = "b"
    shard = 1

    [[databases]]
    name = "prod"
    host = "standby"
    role = "replica"

    [[databases]]
    name = "prod"
    host = "a"
    port = 5433
"#;
const ALICE: &str = "[[users]]\nname = 'alice'\ndatabase = 'prod'\npassword = 'p@ss/w'\n";

fn try_import(main: &str, users: &str) -> Result<(Config, String)> {
    let (main, users) = (Section::parse("pgdog.toml", main)?, Section::parse("users.toml", users)?);
    let (text, notes) = convert(main, users, Path::new("/etc/pgdog"))?;
    Ok((Config::parse(&text, Path::new("out.toml"))?, notes.to_string()))
}

fn import(more: &str, users: &str) -> (Config, String) {
    try_import(&format!("{SHARDS}\n{more}"), users).unwrap()
}

#[test]
fn shards_are_ordered_by_number_and_replicas_follow_their_primary() {
    let (config, notes) = import("", ALICE);
    let shards = &config.databases[0].shards;
    let urls: Vec<_> = shards.iter().map(|url| url.without_password()).collect();
    assert_eq!(urls, ["postgres://alice@a:5433,standby:5432/prod", "postgres://alice@b:5432/prod"]);
    assert_eq!(shards[0].login.password.as_ref().unwrap().as_text(), Some("p@ss/w"));
    assert!(notes.contains("[[databases]] 2: reading from the replica"), "{notes}");
}

#[test]
fn each_key_type_is_one_colo_with_the_hash_of_postgres() {
    let rule = |rest| format!("[[sharded_tables]]\ndatabase = 'prod'\n{rest}\n");
    let rules = ["name = 'users'\ncolumn = 'id'", "column = 'user_id'", "column = 'token'\ndata_type = 'uuid'"];
    let (config, _) = import(&rules.map(rule).concat(), ALICE);
    let database = &config.databases[0];
    assert_eq!(database.rules.sharded.iter().map(|rule| rule.colo.0).collect::<Vec<_>>(), [0, 0, 1]);
    assert!(database.colos.iter().all(|colo| colo.hash == HashFunction::Postgres));
}

#[test]
fn general_settings_keep_their_meaning() {
    let general = "[general]\nhost = '::1'\nworkers = 0\ncheckout_timeout = 1_500\ntls_certificate = 'c.pem'\n\
                   tls_private_key = 'k.pem'\ntls_verify = 'verify_full'\ncross_shard_disabled = true";
    let (Config { server, databases, .. }, _) = import(general, ALICE);
    assert_eq!((server.listen.to_string(), server.threads), ("[::1]:6432".into(), 1));
    assert_eq!((server.pool_timeout.as_millis(), server.tls_key), (1500, Some("/etc/pgdog/k.pem".into())));
    assert_eq!(databases[0].shards[1].ssl_mode, shardwire_cluster::config::SslMode::VerifyFull);
    assert_eq!((databases[0].pool_size, databases[0].multi_shard), (10, shardwire_cluster::config::Guard::Refuse));
}

#[test]
fn every_setting_that_is_dropped_is_listed_without_its_value() {
    let more = "[general]\npooler_mode = 'session'\nnew_thing = 'hunter2'\n[tcp]\nkeepalive = true\n\
                [[sharded_tables]]\ndatabase = 'prod'\ncolumn = 'a'\nhasher = 'sha1'\n\
                [[sharded_tables]]\ndatabase = 'prod'\ncolumn = 'b'\ndata_type = 'vector'\n\
                [[sharded_mappings]]\ndatabase = 'prod'";
    let (_, notes) = import(more, &format!("{ALICE}min_pool_size = 3"));
    for name in ["pooler_mode", "new_thing", "tcp (keepalive)", "sha1", "vector", "sharded_mappings", "min_pool_size"] {
        assert!(notes.contains(name), "{name} is missing from:\n{notes}");
    }
    assert!(!notes.contains("hunter2") && !notes.contains("p@ss"), "{notes}");
}

#[test]
fn users_keep_their_own_roles_and_gain_no_database() {
    let other = "[[databases]]\nname = 'other'\nhost = 'c'\n[admin]\npassword = 'root'";
    let users = format!(
        "{ALICE}[[users]]\nname = 'bob'\ndatabase = 'prod'\npassword = 'b'\nserver_user = 'reader'\n\
         [[users]]\nname = 'alice'\ndatabase = 'other'\npassword = 'different'"
    );
    let (config, notes) = import(other, &users);
    let [alice, bob, admin] = ["alice", "bob", "admin"].map(|name| config.user(name).unwrap());
    assert!(alice.shard_login.is_none() && alice.may_use("prod") && !alice.may_use("other"));
    assert_eq!(bob.shard_login.as_ref().unwrap().role, "reader");
    assert!(admin.admin && !admin.may_use("prod") && !bob.admin);
    assert!(notes.contains("user \"alice\" of database \"other\": it has another password"), "{notes}");
}

#[test]
fn the_first_of_several_passwords_is_kept() {
    let (config, notes) = import("", "[[users]]\nname = 'alice'\ndatabase = 'prod'\npasswords = ['new', 'hunter2']");
    assert_eq!(config.databases[0].shards[0].login.password.as_ref().unwrap().as_text(), Some("new"));
    assert!(notes.contains("further passwords of user \"alice\"") && !notes.contains("hunter2"), "{notes}");
}

#[test]
fn a_name_for_one_shard_of_a_cluster_is_left_out() {
    let (config, notes) = import("[[databases]]\nname = 'direct'\nhost = 'b'\ndatabase_name = 'prod'", ALICE);
    assert_eq!(config.databases.len(), 1);
    assert!(notes.contains("database \"direct\": it is part of \"prod\""), "{notes}");
}

#[test]
fn a_file_that_leaves_the_layout_in_doubt_is_an_error() {
    let error = |more: &str| try_import(&format!("{SHARDS}\n{more}"), ALICE).unwrap_err().to_string();
    assert!(error("[[databases]]\nname = 'prod'\nhost = 'd'\nshard = 3").contains("but no shard 2"));
    assert!(error("[[databases]]\nname = 'prod'\nhost = 'd'").contains("has two primaries"));
    assert!(error("shard = '0'").contains("[[databases]] 3: `shard` must be a whole number"));
    let unquoted = error("password = hunter2");
    assert!(unquoted.starts_with("pgdog.toml:17: ") && !unquoted.contains("hunter2"), "{unquoted}");
}
