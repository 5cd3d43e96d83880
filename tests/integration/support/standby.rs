//! Base backups and streaming standbys of a test's own server.

use std::os::unix::fs::MetadataExt;
use std::process::Command;

use super::{Postgres, Sql, eventually, program};

impl Postgres {
    /// A running standby, made with `pg_basebackup`. `settings` are lines of its `postgresql.conf`.
    pub fn standby(&self, settings: &[&str]) -> Self {
        let standby = self.base_backup(settings, &["--write-recovery-conf"]);
        standby.start();
        standby
    }

    /// A server that has not started yet, made by `pg_basebackup` with these options.
    pub fn base_backup(&self, settings: &[&str], options: &[&str]) -> Self {
        let copy = Self::stopped(settings);
        let data = copy.folder().join("data");
        let own_settings = std::fs::read_to_string(data.join("postgresql.conf")).unwrap();
        std::fs::remove_dir_all(&data).unwrap();
        let mut backup = Command::new(program("pg_basebackup").unwrap());
        backup.args(options).args(["--no-sync", "--checkpoint=fast", "--dbname", &self.url("postgres")]);
        assert!(backup.arg("--pgdata").arg(&data).status().unwrap().success());
        let owner = copy.folder().metadata().unwrap().uid();
        assert!(Command::new("chown").arg("-R").arg(owner.to_string()).arg(&data).status().unwrap().success());
        copy.write_file("postgresql.conf", &own_settings);
        copy
    }

    /// Sets `synchronous_standby_names`, and returns once a running standby counts as synchronous.
    pub async fn require_standby(&self, names: &str) {
        let admin = self.connect("postgres").await;
        admin.run(&format!("ALTER SYSTEM SET synchronous_standby_names = '{names}'")).await;
        admin.run("SELECT pg_reload_conf()").await;
        let synchronous = "SELECT FROM pg_stat_replication WHERE sync_state IN ('sync', 'quorum')";
        eventually("a standby is synchronous", async || !admin.rows(synchronous).await.is_empty()).await;
    }

    /// A URL of the database that lists this server first, and then the standby.
    pub fn url_with(&self, standby: &Self, database: &str) -> String {
        format!("postgres://postgres@127.0.0.1:{},127.0.0.1:{}/{database}", self.port(), standby.port())
    }
}
