//! A routine gets its owner's rights by `SET ROLE`. This keeps its statements from showing that, or abusing it.

use crate::routine::BoundSql;
use crate::routine::machine::Machine;
use shardwire_base::error::{Error, Result};
use shardwire_planner::Edits;
use shardwire_sql::command::Command;
use shardwire_sql::lexer::{OwnedStatement, Statement};
use shardwire_sql::parse::{self, ExprKind, Part};
use shardwire_sql::quote;
use shardwire_txn::settings::ROLE;

impl Machine<'_> {
    /// The statement to run in place of this one.
    pub async fn for_present_role(&mut self, mut query: BoundSql) -> Result<BoundSql> {
        let text = OwnedStatement::new(&query.sql)?;
        self.check_cursor_role(&text.statement())?;
        let Some(role) = &self.host.state().outer_role else { return Ok(query) };
        query.sql = with_role_setting(&text.statement(), role).unwrap_or(query.sql);
        if self.host.routing(&query).await?.reads_role {
            return Err(Error::refused(
                "a SECURITY DEFINER routine that needs several shards runs other code that reads the setting \"role\"",
                "Read the setting in the routine's own statements, and pass it on.",
            ));
        }
        Ok(query)
    }

    /// A cursor over several shards reads ahead, so its owner would later get rows that were read as the definer.
    fn check_cursor_role(&mut self, statement: &Statement) -> Result<()> {
        let role = self.txn().settings().get(ROLE).map(str::to_owned);
        match Command::parse(statement) {
            Some(Command::Declare(declare)) => drop(self.cursor_roles.insert(declare.name, role)),
            Some(Command::Fetch { cursor, .. })
                if self.host.state().outer_role.is_some() && self.cursor_roles.get(&cursor) != Some(&role) =>
            {
                let message = format!("a SECURITY DEFINER routine would read cursor \"{cursor}\" of another role");
                return Err(Error::refused(message, "Open the cursor in the routine."));
            }
            _ => {}
        }
        Ok(())
    }
}

/// The statement with this value wherever it reads the setting `role`. `None` if it does not.
fn with_role_setting(statement: &Statement, role: &str) -> Option<String> {
    let query = |name| format!("SELECT {}::pg_catalog.text AS {name}", quote::literal(role));
    if statement.is_word(0, "show") && statement.is_word(1, ROLE) {
        return Some(query(ROLE));
    }
    let names_role = |at| statement.string(at).is_some_and(|name| name.eq_ignore_ascii_case(ROLE.as_bytes()));
    let tree = (0..statement.tokens.len()).any(names_role).then(|| parse::parse(statement).ok())??;
    let mut edits = Edits::default();
    for expr in Part::Query(&tree).exprs() {
        if let (ExprKind::Call(call), [name, ..]) = (&expr.kind, &expr.args[..])
            && call.name.is_built_in("current_setting")
            && names_role(name.span.start)
            && matches!(name.kind, ExprKind::Value(_) | ExprKind::Cast(_))
        {
            edits.replace(call.span, format!("({})", query("current_setting")));
        }
    }
    (!edits.is_empty()).then(|| edits.apply(statement))
}
