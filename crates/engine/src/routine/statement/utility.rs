//! Calls that stand outside a query's own text: in a `DO` block, in `CREATE TABLE AS` and in views.

use crate::planning;
use crate::routine::BoundSql;
use crate::routine::definition::Definition;
use crate::routine::machine::Machine;
use crate::routine::value::{DataType, Table};
use crate::routine::variables::Variables;
use shardwire_base::error::{Error, Result};
use shardwire_base::type_oid;
use shardwire_catalog::phrases::Phrases;
use shardwire_catalog::{Relation, RelationKind};
use shardwire_planner::clock::expand_chosen_views;
use shardwire_sql::lexer::{Kind, Statement};
use shardwire_sql::{quote, utility};

impl Machine<'_> {
    /// Creates the table empty, and then inserts the query's rows. `None` for any other statement.
    pub(super) async fn create_table_as(
        &mut self,
        statement: &Statement<'_>,
        query: &BoundSql,
    ) -> Result<Option<Table>> {
        let parsed = statement.is_word(0, "create").then(|| utility::parse(statement).ok()).flatten();
        let Some((utility::Kind::CreateAs(create), Some(created))) = parsed.map(|it| (it.kind, it.created)) else {
            return Ok(None);
        };
        let (head, rows) = (statement.slice(0..create.query.start), statement.slice(create.query.range()));
        let name: Vec<_> =
            created.name.schema.iter().chain([&created.name.name]).map(|part| quote::name(part)).collect();
        let find = |machine: &mut Self| {
            let (txn, name) = (&*machine.txn(), &created.name);
            txn.catalog()
                .relation(name.schema.as_deref(), &name.name, &txn.settings().search_path)
                .map(|table| table.oid)
        };
        let before = find(self);
        let empty = self.run_as_it_is(&query.arguments.with(format!("{head} {rows} WITH NO DATA")), 0).await?;
        Box::pin(self.txn().enter()).await?;
        if find(self) == before {
            if (0..create.query.start).any(|at| statement.after(at, "if not exists").is_some()) {
                return Ok(Some(empty));
            }
            let message = format!("another table hides the new table \"{}\"", created.name.name);
            return Err(Error::refused(message, "Give the table's schema."));
        }
        let mut filled = self.run(&query.arguments.with(format!("INSERT INTO {} {rows}", name.join("."))), 0).await?;
        filled.tag = format!("SELECT {}", filled.row_count());
        Ok(Some(filled))
    }

    /// Writes out the views that call routines. `None` if the statement reads none.
    pub(super) async fn expand_views(
        &mut self,
        statement: &Statement<'_>,
        query: &BoundSql,
    ) -> Result<Option<BoundSql>> {
        let context = planning::context(self.txn(), &query.arguments.types);
        let calls = |view: &Relation| {
            matches!(view.kind, RelationKind::View { .. }) && context.catalog.view_needs_steps(view.oid)
        };
        let Some(expansion) = expand_chosen_views(statement, &context, &calls)? else { return Ok(None) };
        let view = self.ask_value(None, &expansion.obstacle).await?;
        if view.is_empty() {
            return Ok(Some(query.arguments.with(expansion.sql)));
        }
        // Postgres's own error comes first if the role may not read the view at all.
        self.ask_value(None, &format!("SELECT FROM {view} WHERE false")).await?;
        let message =
            format!("view {view} calls a routine that needs several shards, and this role cannot read its tables");
        Err(Error::refused(message, "Grant the role SELECT on the view's tables."))
    }

    pub(super) async fn run_block(&mut self, statement: &Statement<'_>, query: &BoundSql) -> Result<Table> {
        let is_language = |at: usize| statement.is_word(at.wrapping_sub(1), "language");
        let text = |at| statement.string(at).map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        let mut tokens = 1..statement.tokens.len();
        let language =
            tokens.clone().find(|&at| is_language(at)).and_then(|at| text(at).or(statement.name(at).map(String::from)));
        let code = tokens.find(|&at| statement.kind(at) == Some(Kind::String) && !is_language(at)).and_then(text);
        let Some(code) = code.filter(|_| language.is_none_or(|language| language == "plpgsql")) else {
            return self.run_as_it_is(query, 0).await;
        };
        let compile = format!("DO {}", quote::literal(&never_run(&code)));
        let conflict = "SELECT pg_catalog.current_setting('plpgsql.variable_conflict')";
        let conflict = self.ask_value(Some(&compile), conflict).await?;
        let mut definition = Definition::of_block(code);
        definition.conflict = shardwire_sql::plpgsql::VariableConflict::named(&conflict).unwrap_or_default();
        let void = DataType::of(type_oid::VOID);
        self.enter(&definition, None, Variables::new(&definition.name), &void).await?;
        let mut table = Table::new(Vec::new(), self.txn());
        (table.tag, table.returns_rows) = ("DO".into(), false);
        Ok(table)
    }
}

/// Code in which Postgres finds the same mistakes as in this block, on the same lines, but which does nothing. A block
/// that closes the added one early only has more of its text after the `RETURN`.
fn never_run(code: &str) -> String {
    let Ok(lexed) = shardwire_sql::lexer::Lexed::new(code) else { return format!("BEGIN RETURN; {code}") };
    let (Some(first), Some(last)) = (lexed.statements().next(), lexed.statements().last()) else {
        return code.to_owned();
    };
    let options = (0..).step_by(3).find(|&at| !first.is_symbol(at, "#")).and_then(|at| first.tokens.get(at));
    let end = last.tokens.last().map_or(0, |token| token.span().end);
    let start = options.map_or(0, |token| token.span().start).min(end);
    format!("{} BEGIN RETURN; {}; END", &code[..start], &code[start..end])
}
