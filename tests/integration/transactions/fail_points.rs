//! Stops a router, or crashes a shard, at each step of a commit and of recovery. The last shard is the coordinator.

use std::path::PathBuf;

use tempfile::TempDir;

use super::{Bank, PAID, UNPAID};
use crate::support::{Cluster, Config, Postgres, Router, Sql, connect, eventually, try_connect};

const VARIABLE: &str = "SHARDWIRE_FAIL_POINTS";

/// Holds a router at a step.
struct Pause(TempDir);

impl Pause {
    async fn at(step: &str, config: Config) -> (Self, Router) {
        let pause = Self(tempfile::tempdir().unwrap());
        let router = Router::start(config.env(VARIABLE, &format!("{step}=wait:{}", pause.file().display()))).await;
        (pause, router)
    }

    fn file(&self) -> PathBuf {
        self.0.path().join("go")
    }

    async fn reached(&self) {
        eventually("the fail point is reached", async || self.file().with_extension("reached").exists()).await;
    }

    fn release(&self) {
        std::fs::write(self.file(), "").unwrap();
    }
}

/// Has a router of its own die at this step of the payout, with no other router running.
pub(super) async fn die_paying_out(bank: &mut Bank, step: &str, user: &str) {
    bank.router.kill();
    let mut doomed = Router::start(bank.router.config().env(VARIABLE, &format!("{step}=exit"))).await;
    let client = connect(&doomed.url_as(user, "secret", "app")).await;
    assert!(client.try_rows(&bank.payout()).await.is_err());
    assert_eq!(doomed.exited().await.code(), Some(137), "{step}");
}

/// Pays out through a router that waits at this step until `meanwhile` is done. Returns the SQLSTATE, if it fails.
pub(super) async fn pay_out_around(bank: &Bank, step: &str, meanwhile: impl AsyncFnOnce()) -> Option<String> {
    let (pause, router) = Pause::at(step, bank.router.config()).await;
    let (client, payout) = (router.connect().await, bank.payout());
    let (outcome, ()) = tokio::join!(client.try_rows(&payout), async {
        pause.reached().await;
        meanwhile().await;
        pause.release();
    });
    outcome.err().map(|error| error.code().unwrap().code().to_owned())
}

async fn reset(bank: &Bank) {
    bank.cluster.on_each("UPDATE accounts SET balance = 100").await;
}

#[tokio::test]
async fn a_router_that_dies_at_any_step_leaves_all_or_nothing() {
    let mut bank = Bank::new().await;
    for (step, left_prepared, balances) in [
        ("commit.checked", 0, UNPAID),
        ("commit.announced", 0, UNPAID),
        ("commit.prepared", 2, UNPAID),
        ("commit.decided", 2, PAID),
        ("commit.finished", 0, PAID),
    ] {
        die_paying_out(&mut bank, step, "postgres").await;
        assert_eq!(bank.prepared().await.len(), left_prepared, "{step}");
        bank.router.restart().await;
        bank.wait_until_tidy().await;
        assert_eq!(bank.balances().await, balances, "{step}");
        reset(&bank).await;
    }
}

#[tokio::test]
async fn a_schema_change_whose_router_died_half_way_is_completed() {
    let bank = Bank::new().await;
    let doomed = Router::start(bank.router.config().env(VARIABLE, "commit.finishing=exit")).await;
    assert!(doomed.connect().await.try_rows("CREATE TABLE notes (shard_key varchar)").await.is_err());
    bank.wait_until_tidy().await;
    assert_eq!(bank.cluster.on_each("SELECT count(*) FROM notes").await, [["0"]; 3]);
    assert_eq!(bank.connect().await.rows("SELECT * FROM notes").await, [""; 0]);
}

#[tokio::test]
async fn recovery_that_dies_at_any_step_is_taken_up_again() {
    let mut bank = Bank::new().await;
    for (commit_step, balances) in [("commit.prepared", UNPAID), ("commit.decided", PAID)] {
        die_paying_out(&mut bank, commit_step, "postgres").await;
        for step in ["recovery.found", "recovery.asked", "recovery.finished"] {
            let config = bank.router.config().env(VARIABLE, &format!("{step}=exit"));
            assert_eq!(config.run(&["serve"]).await.code, Some(137), "{step}");
        }
        if balances == PAID {
            let config = bank.router.config().env(VARIABLE, "recovery.forgetting=exit");
            assert_eq!(config.run(&["serve"]).await.code, Some(137));
        }
        bank.router.restart().await;
        bank.wait_until_tidy().await;
        assert_eq!(bank.balances().await, balances, "{commit_step}");
    }
}

#[tokio::test]
async fn recovery_leaves_a_slow_commit_alone() {
    let bank = Bank::new().await;
    let coordinator = bank.cluster.connect(2).await;
    let asking = "SELECT FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'advisory'";
    let outcome = pay_out_around(&bank, "commit.prepared", async || {
        // Recovery waits for only 50 ms in each round, which `eventually` looks too seldom to see.
        let asked = async {
            while coordinator.rows(asking).await.is_empty() {
                tokio::time::sleep(std::time::Duration::from_millis(5)).await;
            }
        };
        tokio::time::timeout(crate::support::PATIENCE, asked).await.expect("recovery asks the coordinator");
        eventually("recovery gives up", async || coordinator.rows(asking).await.is_empty()).await;
        assert_eq!(bank.prepared().await.len(), 2);
    });
    assert_eq!((outcome.await, bank.balances().await), (None, PAID.to_vec()));
}

#[tokio::test]
async fn a_router_that_freezes_before_deciding_is_given_up_on() {
    let bank = Bank::new().await;
    let outcome = pay_out_around(&bank, "commit.prepared", async || bank.wait_until_tidy().await).await;
    assert_eq!((outcome.as_deref(), bank.balances().await), (Some("08007"), UNPAID.to_vec()));
}

#[tokio::test]
async fn a_shard_that_crashes_at_any_step_leaves_all_or_nothing() {
    let (first, last) = (Postgres::new(&[]), Postgres::new(&[]));
    let cluster = Cluster::on(&[&first, &first, &last]).await;
    let config = Config::new(&cluster);
    let bank = Bank::open(cluster, config, 1).await;
    for (step, server, told, balances) in [
        ("commit.announced", &first, "failed", UNPAID),
        ("commit.prepared", &first, "committed", PAID),
        ("commit.prepared", &last, "unknown", UNPAID),
        ("commit.decided", &first, "committed", PAID),
        ("commit.decided", &last, "committed", PAID),
    ] {
        let outcome = match pay_out_around(&bank, step, async || server.crash()).await.as_deref() {
            None => "committed",
            Some("08007") => "unknown",
            Some(_) => "failed",
        };
        server.start();
        bank.wait_until_tidy().await;
        assert_eq!((outcome, bank.balances().await), (told, balances.to_vec()), "{step}");
        reset(&bank).await;
    }
}

#[tokio::test]
async fn a_decision_is_kept_while_a_shard_cannot_be_asked() {
    let (steady, crashing) = (Postgres::new(&[]), Postgres::new(&[]));
    let cluster = Cluster::on(&[&steady, &crashing, &steady]).await;
    let config = Config::new(&cluster);
    let mut bank = Bank::open(cluster, config, 1).await;
    die_paying_out(&mut bank, "commit.decided", "postgres").await;
    let home = bank.cluster.connect(0).await;
    let name = home.value(super::PREPARED).await;
    crashing.crash();
    bank.router.restart().await;
    // Each of these is finished by a round of its own, and no round hears from every shard.
    for round in 0..3 {
        eventually("the home shard is recovered", async || home.rows(super::PREPARED).await.is_empty()).await;
        home.run(&format!("BEGIN; PREPARE TRANSACTION '{name}{round}'")).await;
    }
    crashing.start();
    bank.wait_until_tidy().await;
    assert_eq!(bank.balances().await, PAID);
}

#[tokio::test]
async fn what_a_users_own_role_prepared_is_recovered_without_a_superuser() {
    let server = Postgres::new(&[]);
    server.connect("postgres").await.run("CREATE ROLE owner LOGIN; CREATE ROLE teller LOGIN").await;
    let cluster = Cluster::on(&[&server; 3]).await;
    for shard in 0..3 {
        cluster.connect(shard).await.run(&format!("ALTER DATABASE {} OWNER TO owner", cluster.name(shard))).await;
    }
    let urls: Vec<_> = cluster.urls().iter().map(|url| url.replace("//postgres", "//owner")).collect();
    let user = "[[users]]\nname = 'ada'\npassword = 'secret'\nshard_user = 'teller'";
    let config = Config::new(&cluster).shards(&urls).append(user);
    let mut bank = Bank::open(cluster, config, 1).await;

    die_paying_out(&mut bank, "commit.decided", "ada").await;
    bank.router.restart().await;
    bank.wait_until_tidy().await;
    assert_eq!(bank.balances().await, PAID);
}

#[tokio::test]
async fn a_consistent_read_finishes_what_a_dead_router_decided() {
    let mut bank = Bank::new().await;
    die_paying_out(&mut bank, "commit.decided", "postgres").await;
    let (_recovery_held, router) = Pause::at("recovery.found", bank.router.config()).await;
    let client = router.connect().await;
    client.run("SET shardwire.consistent_reads = off").await;
    assert_eq!(client.value("SELECT sum(balance) FROM accounts").await, "610");
    client.run("RESET shardwire.consistent_reads").await;
    assert_eq!(client.value("SELECT sum(balance) FROM accounts").await, "600");
    assert_eq!(bank.balances().await, PAID);
}

#[tokio::test]
async fn whoever_has_seen_a_part_of_a_commit_waits_for_the_rest() {
    let bank = Bank::new().await;
    let (reader, bystander) = (bank.connect().await, bank.connect().await);
    let (pause, router) = Pause::at("commit.decided", bank.router.config()).await;
    let (client, payout) = (router.connect().await, bank.payout());
    tokio::join!(client.run(&payout), async {
        pause.reached().await;
        assert_eq!(bystander.value(&format!("BEGIN; {}; COMMIT", bank.balance(3))).await, "100");
        assert_eq!(reader.value(&format!("BEGIN; {}", bank.balance(2))).await, "110");
        // Recovery finishes the commit for the router that is held.
        assert_eq!(reader.value(&bank.balance(0)).await, "80");
        pause.release();
    });
}

#[tokio::test]
async fn a_commit_in_doubt_holds_up_only_statements_that_need_it() {
    let (steady, crashing) = (Postgres::new(&[]), Postgres::new(&[]));
    let cluster = Cluster::on(&[&steady, &steady, &crashing]).await;
    let config = Config::new(&cluster);
    let mut bank = Bank::open(cluster, config, 1).await;
    let doomed = Router::start(bank.router.config().env(VARIABLE, "commit.decided=exit")).await;
    bank.router.signal(libc::SIGSTOP);
    let transfer = format!("{}; {}", bank.credit(1, -5), bank.credit(2, 5));
    assert!(doomed.connect().await.try_rows(&transfer).await.is_err());
    crashing.crash();
    bank.router.signal(libc::SIGCONT);

    let client = bank.connect().await;
    let both = format!("SELECT count(*) FROM accounts WHERE shard_key IN ('{}')", bank.accounts[..2].join("', '"));
    assert_eq!(client.value(&both).await, "2");
    for level in ["READ COMMITTED", "REPEATABLE READ"] {
        let sql = format!("BEGIN ISOLATION LEVEL {level}; {}; {}; COMMIT", bank.balance(0), bank.balance(1));
        assert_eq!(client.rows(&sql).await, ["100", "100"]);
    }
    crashing.start();
    bank.router.restart().await;
    bank.wait_until_tidy().await;
    assert_eq!(bank.balances().await, [100, 95, 105]);
}

#[tokio::test]
async fn a_commit_of_one_of_postgress_own_roles_is_recovered_without_its_password() {
    let cluster = Cluster::new(3).await;
    let (own, user) = (format!("{}_own", cluster.name(0)), format!("{}_user", cluster.name(0)));
    let home = cluster.connect(0).await;
    home.run(&format!("CREATE ROLE {own} LOGIN; CREATE ROLE {user} LOGIN PASSWORD 'secret'")).await;
    for shard in 0..3 {
        home.run(&format!("ALTER DATABASE {} OWNER TO {own}", cluster.name(shard))).await;
    }
    let urls: Vec<_> = cluster.urls().iter().map(|url| url.replacen("//postgres@", &format!("//{own}@"), 1)).collect();
    let config = Config::new(&cluster).shards(&urls).database("postgres_roles = true");
    assert!(config.run(&["check"]).await.failure().contains("Only a superuser can read pg_authid"));

    let function = "CREATE FUNCTION public.password_of(name text, OUT text, OUT text) SECURITY DEFINER LANGUAGE sql \
                    AS 'SELECT rolname, rolpassword FROM pg_authid WHERE rolname = name'";
    cluster.on_each(function).await;
    let mut bank = Bank::open(cluster, config.database("auth_query = 'SELECT * FROM public.password_of($1)'"), 1).await;
    let refusal = try_connect(&bank.router.url_as(&user, "secret", "app")).await.err().unwrap();
    assert!(
        refusal.as_db_error().unwrap().message().ends_with(&format!("GRANT \"{user}\" TO \"{own}\"")),
        "{refusal:?}"
    );

    home.run(&format!("GRANT {user} TO {own}")).await;
    die_paying_out(&mut bank, "commit.decided", &user).await;
    assert_eq!(bank.prepared().await.len(), 2);
    bank.router.restart().await;
    bank.wait_until_tidy().await;
    assert_eq!(bank.balances().await, PAID);
}
