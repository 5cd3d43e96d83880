//! Values are kept as text, and a few settings change what some types' text means. This keeps the two in step.

use futures_util::future::BoxFuture;

use crate::routine::convert::{literal, snippet};
use crate::routine::machine::Machine;
use crate::routine::value::{DataType, Table, Value, record_literal};
use crate::routine::variables::Variables;
use shardwire_base::error::{Error, Result};
use shardwire_catalog::{Catalog, FIRST_USER_OID};
use shardwire_sql::quote;
use shardwire_txn::settings::Settings;

/// Which way a value crosses a routine's `SET` clauses.
#[derive(Clone, Copy, PartialEq)]
enum Crossing {
    In,
    Out,
}

impl Machine<'_> {
    /// Prints the arguments as the routine's settings would. Those must not be in force yet.
    pub async fn reprint_arguments(&mut self, variables: &mut Variables, settings: &[(String, String)]) -> Result<()> {
        for slot in &mut variables.slots {
            self.reprint(&mut slot.value, settings, Crossing::In).await?;
        }
        Ok(())
    }

    /// Prints the result as the caller's settings would. Those must be in force again.
    pub async fn reprint_result(&mut self, result: &mut Table, settings: &[(String, String)]) -> Result<()> {
        for row in &mut result.rows {
            for (text, column) in row.iter_mut().zip(&result.columns) {
                let mut value = Value { data_type: column.data_type.clone(), text: text.take() };
                self.reprint(&mut value, settings, Crossing::Out).await?;
                *text = value.text;
            }
        }
        Ok(())
    }

    fn reprint<'a>(
        &'a mut self,
        value: &'a mut Value,
        settings: &'a [(String, String)],
        crossing: Crossing,
    ) -> BoxFuture<'a, Result<()>> {
        Box::pin(async move {
            let catalog = self.catalog();
            let used: Vec<_> =
                settings.iter().filter(|(name, _)| depends_on(&value.data_type, name, &catalog)).collect();
            if value.text.is_none() || used.is_empty() {
                return Ok(());
            }
            if value.data_type.fields.is_some() {
                let mut fields = value.fields();
                for field in &mut fields {
                    self.reprint(field, settings, crossing).await?;
                }
                value.text = Some(record_literal(fields.iter().map(|field| field.text.as_deref())));
                return Ok(());
            }
            let (mut declarations, mut enter, mut leave) = (String::new(), String::new(), String::new());
            for (at, (name, own)) in used.into_iter().enumerate() {
                let name = quote::literal(name);
                declarations += &format!("s{at} pg_catalog.text := pg_catalog.current_setting({name}); ");
                enter += &format!("PERFORM pg_catalog.set_config({name}, {}, true); ", quote::literal(own));
                leave += &format!("PERFORM pg_catalog.set_config({name}, s{at}, true); ");
            }
            declarations += "r record; printed pg_catalog.text;";
            let read = format!("SELECT {} AS v INTO r;", literal(value, &catalog)?);
            let print = "printed := pg_catalog.format('%s', r.v);";
            let steps = match crossing {
                Crossing::In => format!("{read} {enter} {print} {leave}"),
                Crossing::Out => format!("{enter} {read} {leave} {print}"),
            };
            value.text = Some(self.compute(&snippet(&declarations, &steps, "printed")).await?);
            Ok(())
        })
    }

    /// Refuses to go on if a step has changed a setting under which a variable was printed.
    pub fn check_still_readable(&mut self, variables: &Variables, before: &Settings) -> Result<()> {
        let catalog = self.catalog();
        for name in ["search_path", "datestyle", "intervalstyle"] {
            if before.get(name) == self.txn().settings().get(name) {
                continue;
            }
            let mut slots = variables.slots.iter().filter(|slot| slot.value.text.is_some());
            if let Some(slot) = slots.find(|slot| depends_on(&slot.value.data_type, name, &catalog)) {
                let message = format!("setting {name} here would change the value of variable \"{}\"", slot.name);
                return Err(Error::refused(message, "Give the routine a SET clause."));
            }
        }
        Ok(())
    }
}

fn depends_on(data_type: &DataType, setting: &str, catalog: &Catalog) -> bool {
    let prefixes: &[&str] = match setting.to_ascii_lowercase().as_str() {
        "search_path" => &["reg"],
        "timezone" => &["timestamptz", "tstz"],
        "datestyle" => &["date", "timestamp", "tstz", "tsrange", "tsmultirange"],
        "intervalstyle" => &["interval"],
        _ => return false,
    };
    let built_in = catalog.type_by_oid(catalog.base_type(data_type.oid)).filter(|it| it.oid < FIRST_USER_OID);
    built_in.is_some_and(|it| prefixes.iter().any(|prefix| it.name.trim_start_matches('_').starts_with(prefix)))
        || data_type.field_list().iter().any(|field| depends_on(&field.data_type, setting, catalog))
}
