//! `RAISE`, `ASSERT` and exception handlers. A block with handlers is a subtransaction on every shard that it uses.

use super::{Flow, Frame, NULL_NOT_ALLOWED};
use crate::routine::convert::{READ_RESULT, snippet};
use crate::routine::machine::Machine;
use crate::routine::postgres_error;
use crate::routine::value::Value;
use shardwire_base::error::Result;
use shardwire_base::wire::backend;
use shardwire_base::{sqlstate, type_oid};
use shardwire_sql::plpgsql::{Block, Condition, Raise};
use shardwire_sql::quote;

const ASSERT_FAILURE: &str = "P0004";
/// From the least severe, as `client_min_messages` names them.
const LEVELS: [&str; 5] = ["debug", "log", "notice", "warning", "error"];

/// The protocol's tag for an option of `RAISE`, or an item of `GET STACKED DIAGNOSTICS`.
pub fn field_tag(name: &str) -> u8 {
    match name.trim_end_matches("_name") {
        "detail" => b'D',
        "hint" => b'H',
        "column" => b'c',
        "constraint" => b'n',
        "datatype" => b'd',
        "table" => b't',
        "schema" => b's',
        "errcode" => b'C',
        _ => b'M',
    }
}

fn is_sqlstate(text: &str) -> bool {
    text.len() == 5 && text.bytes().all(|byte| byte.is_ascii_digit() || byte.is_ascii_uppercase())
}

impl Machine<'_> {
    pub(super) async fn steps_with_handlers<'p>(
        &mut self,
        frame: &mut Frame<'_>,
        block: &'p Block,
    ) -> Result<Flow<'p>> {
        let (scopes, loops) = (frame.variables.scopes.len(), self.loops.len());
        self.txn().begin_subtransaction();
        self.subtransactions += 1;
        let outcome = self.steps(frame, &block.steps).await;
        self.subtransactions -= 1;
        let error = match self.end_subtransaction(outcome).await? {
            Ok(flow) => return Ok(flow),
            Err(error) => self.with_context(error),
        };
        frame.variables.close_to(scopes);
        self.loops.truncate(loops);
        for handler in &block.handlers {
            if self.matches(&handler.conditions, &error.code()).await? {
                frame.variables.declare("sqlstate", Value::new(type_oid::TEXT, error.code()));
                frame.variables.declare("sqlerrm", Value::new(type_oid::TEXT, error.message()));
                let line = self.host.state().context.last().cloned().unwrap_or_default();
                let outer = frame.handled.replace((error, line));
                let outcome = self.steps(frame, &handler.steps).await;
                frame.handled = outer;
                return outcome;
            }
        }
        Err(error)
    }

    async fn matches(&mut self, conditions: &[Condition], code: &str) -> Result<bool> {
        for condition in conditions {
            let is_match = match condition {
                Condition::Named(name) if name == "others" => {
                    code != sqlstate::QUERY_CANCELED && code != ASSERT_FAILURE
                }
                Condition::SqlState(own) => own == code || (own.ends_with("000") && own.get(..2) == code.get(..2)),
                // Only Postgres has the list of names, and some stand for several codes.
                Condition::Named(name) => {
                    let steps = format!(
                        "BEGIN RAISE SQLSTATE {}; EXCEPTION WHEN {} THEN v := 't'; \
                         WHEN OTHERS OR query_canceled OR assert_failure THEN v := 'f'; END;",
                        quote::literal(code),
                        quote::name(name)
                    );
                    self.ask_once(Some(&snippet("v pg_catalog.text;", &steps, "v")), READ_RESULT).await? == "t"
                }
            };
            if is_match {
                return Ok(true);
            }
        }
        Ok(false)
    }

    async fn code_of(&mut self, condition: &str) -> Result<String> {
        if is_sqlstate(condition) {
            return Ok(condition.to_owned());
        }
        let steps = format!(
            "BEGIN RAISE {}; EXCEPTION WHEN OTHERS OR query_canceled OR assert_failure THEN v := SQLSTATE; END;",
            quote::name(condition)
        );
        let code = self.ask_once(Some(&snippet("v pg_catalog.text;", &steps, "v")), READ_RESULT).await;
        code.map_err(|error| error.without_field(b'W'))
    }

    pub(super) async fn raise(&mut self, frame: &mut Frame<'_>, raise: &Raise) -> Result<()> {
        let Raise { level, condition, format, arguments, options } = raise;
        if condition.is_none() && format.is_none() && options.is_empty() {
            let outside =
                || postgres_error("0Z002", "RAISE without parameters cannot be used outside an exception handler");
            let (error, line) = frame.handled.clone().ok_or_else(outside)?;
            self.set_context(line);
            return Err(error);
        }
        let mut fields = Vec::new();
        fields
            .extend(condition.iter().map(|(Condition::Named(name) | Condition::SqlState(name))| (b'C', name.clone())));
        if let Some(format) = format {
            fields.push((b'M', self.format_message(frame, format, arguments).await?));
        }
        for (option, expression) in options {
            let is_null = || postgres_error(NULL_NOT_ALLOWED, "RAISE statement option cannot be null");
            let text = self.evaluate(frame, expression).await?.text.ok_or_else(is_null)?;
            if fields.iter().any(|(tag, _)| *tag == field_tag(option)) {
                let message = format!("RAISE option already specified: {}", option.to_ascii_uppercase());
                return Err(postgres_error(sqlstate::SYNTAX_ERROR, message));
            }
            fields.push((field_tag(option), text));
        }
        let level = level.as_deref().unwrap_or("exception");
        let named = fields.iter().find(|(tag, _)| *tag == b'C').map(|(_, name)| name.clone());
        let code = match (&named, level) {
            (Some(name), _) if name != "00000" => self.code_of(name).await?,
            (_, "exception") => "P0001".into(),
            (_, "warning") => sqlstate::WARNING.into(),
            _ => "00000".into(),
        };
        let report = postgres_error(&code, named.unwrap_or_else(|| code.clone())).with_field(b'R', "exec_stmt_raise");
        let report =
            fields.into_iter().filter(|(tag, _)| *tag != b'C').fold(report, |it, (tag, text)| it.with_field(tag, text));
        if level == "exception" {
            return Err(report);
        }
        if level == "log" {
            tracing::info!(text = ?report.message(), "RAISE LOG in a routine");
        }
        let rank = |level: &str| LEVELS.iter().position(|known| level.to_ascii_lowercase().starts_with(known));
        let least = self.txn().settings().given_or_reported("client_min_messages").and_then(rank).or(rank("notice"));
        if level == "info" || rank(level) >= least {
            let notice = self.with_context(report).with_severity(&level.to_ascii_uppercase());
            backend::notice(self.host.parts().1.out(), &notice);
        }
        Ok(())
    }

    async fn format_message(&mut self, frame: &Frame<'_>, format: &str, arguments: &[String]) -> Result<String> {
        let (mut message, mut arguments, mut characters) = (String::new(), arguments.iter(), format.chars().peekable());
        while let Some(character) = characters.next() {
            if character != '%' || characters.next_if_eq(&'%').is_some() {
                message.push(character);
            } else if let Some(argument) = arguments.next() {
                message += self.evaluate(frame, argument).await?.text.as_deref().unwrap_or("<NULL>");
            }
        }
        Ok(message)
    }

    pub(super) async fn assert(&mut self, frame: &mut Frame<'_>, condition: &str, message: Option<&str>) -> Result<()> {
        let is_off = self.txn().settings().get("plpgsql.check_asserts").and_then(shardwire_txn::settings::boolean)
            == Some(false);
        if is_off || self.holds(frame, condition).await? {
            return Ok(());
        }
        let text = match message {
            Some(message) => self.evaluate(frame, message).await?.text,
            None => None,
        };
        Err(postgres_error(ASSERT_FAILURE, text.unwrap_or_else(|| "assertion failed".into())))
    }
}
