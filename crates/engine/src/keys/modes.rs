//! Which constraints the transaction has deferred with `SET CONSTRAINTS`.

use serde_json::{Map, Value};

use shardwire_sql::lexer::OwnedStatement;
use shardwire_txn::transaction::Transaction;

/// Stands for `ALL`. No constraint has this name.
const ALL: &str = "";

/// Whether each constraint is deferred, by its name. One that is missing has the mode of `ALL`, or else its own.
#[derive(Clone, Default)]
pub struct ConstraintModes(Map<String, Value>);

impl ConstraintModes {
    pub fn of(txn: &Transaction) -> Self {
        txn.constraint_modes().fold(Self::default(), Self::after)
    }

    pub fn all_immediate() -> Self {
        Self(Map::from_iter([(ALL.to_owned(), false.into())]))
    }

    /// The modes after one more `SET CONSTRAINTS`.
    pub fn after(mut self, sql: &str) -> Self {
        let Ok(owned) = OwnedStatement::new(sql) else { return self };
        let statement = owned.statement();
        let last = statement.tokens.len().saturating_sub(1);
        let is_deferred = Value::from(statement.is_word(last, "deferred"));
        if statement.is_word(2, "all") {
            return Self(Map::from_iter([(ALL.to_owned(), is_deferred)]));
        }
        let names = (2..last).filter(|&at| !statement.is_symbol(at + 1, ".")).filter_map(|at| statement.name(at));
        self.0.extend(names.map(|name| (name.into_owned(), is_deferred.clone())));
        self
    }

    pub fn makes_any_immediate(&self) -> bool {
        self.0.values().any(|is_deferred| *is_deferred == false)
    }

    pub fn json(&self) -> String {
        Value::Object(self.0.clone()).to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_overrides_all_until_all_is_set_again() {
        let modes = ConstraintModes::default().after("SET CONSTRAINTS ALL DEFERRED");
        assert!(!modes.makes_any_immediate());
        let modes = modes.after("set constraints app.\"Mixed\", plain immediate");
        assert_eq!(modes.json(), r#"{"":true,"Mixed":false,"plain":false}"#);
        assert_eq!(modes.after("SET CONSTRAINTS ALL IMMEDIATE").json(), r#"{"":false}"#);
    }
}
