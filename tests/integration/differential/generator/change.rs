//! Writes whose conditions and rows come from generated queries. None of them can fail.

use super::Generator;
use super::tables::Type::{Int, Key};

impl Generator {
    /// A write, and the reads that show what it stored and where.
    pub(super) fn change(&mut self) -> (String, &'static [&'static str]) {
        match self.below(4) {
            0 => (self.update("tickets", "parent_id"), &["SELECT shard_key, id, parent_id FROM tickets"]),
            1 => (self.update("orders", "quantity"), &["TABLE orders"]),
            2 => (self.delete(), &["TABLE comments"]),
            _ => (self.insert(), &["TABLE visits", "SELECT * FROM visits WHERE shard_key = 'k1'"]),
        }
    }

    fn update(&mut self, name: &str, column: &str) -> String {
        let (table, scope) = self.any_table(|table| table.name == name);
        let value = if self.may_nest(40) {
            format!("(SELECT count(*) {})", self.filtered_table(Int).0)
        } else {
            self.value_of(&scope, Int).sql
        };
        let returning = self.maybe(50, |g| format!(" RETURNING {}", g.value(&scope).sql));
        format!("UPDATE {table} SET {column} = {value} WHERE {}{returning}", self.condition(&scope))
    }

    fn delete(&mut self) -> String {
        let (table, scope) = self.any_table(|table| table.name == "comments");
        if self.chance(70) {
            return format!("DELETE FROM {table} WHERE {}", self.condition(&scope));
        }
        let (from, _) = self.correlated(&scope);
        format!("DELETE FROM {table} {}", from.replacen("FROM", "USING", 1))
    }

    fn insert(&mut self) -> String {
        let (sources, scope) = self.joined_sources();
        let (key, id) = (self.value_of(&scope, Key).sql, self.value_of(&scope, Int).sql);
        let rest = self.filtered(&sources, &scope);
        format!("INSERT INTO visits SELECT coalesce({key}, 'k1'), {id}, date '2024-02-03' {rest}")
    }
}
