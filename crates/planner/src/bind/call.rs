//! What a call may do, and where it must therefore run. A name with overloads may do what any of them does.

use super::graph::Bound;
use super::spread::Spread;
use super::{Access, Binder, Scan};
use crate::{Context, Purpose};
use shardwire_base::error::Error;
use shardwire_catalog::phrases::QualifiedName;
use shardwire_catalog::{ANY_SEQUENCE, Behavior, Effects, Function, FunctionKind, Relation, Volatility};
use shardwire_sql::parse::{Call, Expr, ExprKind, Name};

impl<'a> Binder<'a, '_> {
    /// `argument_depth` is that of the innermost query that the arguments refer to.
    pub fn call(&mut self, call: &Call, args: &[Expr], argument_depth: usize) {
        let Name { schema, name } = &call.name;
        let (catalog, path) = (self.context.catalog, self.context.search_path);
        let mut overloads = catalog.functions(schema.as_deref(), name, path);
        let fits = |function: &&Function| function.argument_counts.contains(&args.len());
        if call.order.is_empty() && overloads.iter().any(fits) {
            overloads.retain(fits);
        }
        let is_aggregate = overloads.iter().any(|function| function.kind == FunctionKind::Aggregate)
            || ["grouping", "json_arrayagg", "json_objectagg"].iter().any(|word| call.name.is_built_in(word));
        if is_aggregate && call.over.is_none() {
            self.notes.aggregates.push((call.span.start, argument_depth));
            self.levels.get_mut(argument_depth).unwrap_or(&mut self.level).has_aggregates = true;
        }
        if overloads.iter().any(|function| may_return_set(function)) {
            self.notes.set_returning.push(call.span.start);
        }
        if overloads.is_empty() && !is_grammar(name) && catalog.type_named(schema.as_deref(), name, path).is_none() {
            self.found.findings.unknown_names = true;
        }
        if overloads.iter().all(|function| function.is_built_in()) && self.special_call(name, args, call.span.start) {
            return;
        }
        for function in overloads {
            self.found.findings.calls_routines |= catalog.needs_steps(function);
            let mut behavior = function.behavior();
            if self.found.is_for_route && catalog.needs_steps(function) && self.confine(function, args, call.span.start)
            {
                (behavior.reach.reads.sharded, behavior.reach.writes.sharded) = (false, false);
            }
            self.run(&behavior, call.span.start, || format!("function {name}"));
        }
    }

    /// Counts a call as a use of a table under the key in one of its arguments, if the routine is proved to stay there.
    fn confine(&mut self, function: &Function, args: &[Expr], at: usize) -> bool {
        let Some(key) = self.context.catalog.key_argument(function.oid) else { return false };
        let name_of = |arg: &Expr| {
            let before = arg.span.start.wrapping_sub(1);
            self.statement
                .name(before.wrapping_sub(1))
                .filter(|_| matches!(self.statement.spelling(before), "=>" | ":="))
        };
        let by_name = args.iter().find(|arg| key.name.is_some() && name_of(arg).as_deref() == key.name);
        let argument = by_name.or(args.get(key.position).filter(|arg| name_of(arg).is_none()));
        let (Some(argument), Some((colo, _)), Some(key_type)) = (argument, key.table.key(), key.table.key_type) else {
            return false;
        };
        let purpose = if function.reach.writes.is_empty() { Purpose::Find } else { Purpose::Store };
        match self.bound(argument, key_type) {
            Some(bound @ Bound::Keys(_)) => {
                let var = self.keyed(Some(key_type));
                self.found.graph.bound(var, bound);
                self.found.scans.push(Scan { at: self.site(at), relation: key.table, key: var, purpose });
            }
            // The call may be made for rows that a condition then drops, so only a row's own key is surely this shard's.
            Some(Bound::Var(var))
                if self
                    .found
                    .scans
                    .iter()
                    .any(|scan| scan.key == var && scan.relation.key().is_some_and(|it| it.0 == colo)) => {}
            _ => return false,
        }
        if purpose == Purpose::Store {
            self.found.access = Access::Write;
        }
        true
    }

    pub fn call_by_name(&mut self, name: &str, at: usize) {
        for function in self.context.catalog.functions(None, name, self.context.search_path) {
            self.run(&function.behavior(), at, || format!("function {name}"));
        }
    }

    pub fn operator(&mut self, operator: &str, at: usize) {
        let (schema, symbol) =
            operator.rsplit_once('.').map_or((None, operator), |(schema, rest)| (Some(schema), rest));
        for found in self.context.catalog.operators(schema, symbol, self.context.search_path) {
            self.run(&found.behavior, at, || format!("operator {symbol}"));
        }
    }

    /// Takes account of code that runs where its call is evaluated, and sees only that shard.
    pub fn run(&mut self, behavior: &Behavior, at: usize, what: impl Fn() -> String) {
        let Behavior { reach, effects, volatility } = behavior;
        self.found.effects.merge(effects);
        if let Some(refusal) = reach_refusal(behavior, what) {
            self.refuse(refusal);
        }
        if !reach.writes.is_empty() {
            self.found.access = Access::Write;
        }
        if reach.touches().unsharded || effects.temporary || effects.uses_advisory_locks() {
            self.pin_to_home(at);
        } else if effects.hidden_state {
            self.found.home_by_default.push(self.site(at));
            self.notes.home_calls.push(at);
            self.level.demands.push(Spread::Apart);
        }
        if *volatility == Volatility::Volatile {
            self.notes.unrepeatable.push(at);
        }
    }

    fn pin_to_home(&mut self, at: usize) {
        self.found.home.push(self.site(at));
        self.notes.unrepeatable.push(at);
        self.notes.home_calls.push(at);
        self.level.demands.push(Spread::Apart);
    }

    /// Handles the built-in functions whose arguments matter. Returns whether nothing is left to note.
    fn special_call(&mut self, name: &str, args: &[Expr], at: usize) -> bool {
        match (name, args) {
            ("set_config", [setting, _, is_local]) if self.view.is_none() => {
                self.found.set_config_calls.push([constant_token(setting), constant_token(is_local)]);
                self.found.names_set.push(self.setting_name(setting));
            }
            ("nextval" | "currval" | "setval", [sequence, ..]) => self.sequence_call(name, Some(sequence), at),
            ("lastval", []) => self.sequence_call(name, None, at),
            _ => {
                if let ("current_setting", [setting, ..]) = (name, args) {
                    self.found.findings.reads_setting = true;
                    self.found.names_read.push(self.setting_name(setting));
                }
                if takes_oids(name) {
                    self.found.home_by_default.push(self.site(at));
                }
                return false;
            }
        }
        self.notes.unrepeatable.push(at);
        true
    }

    fn setting_name(&self, expr: &Expr) -> Option<String> {
        Some(String::from_utf8_lossy(&self.statement.string(constant_token(expr)?)?).to_lowercase())
    }

    fn sequence_call(&mut self, name: &str, argument: Option<&Expr>, at: usize) {
        let sequence = argument.and_then(|argument| self.sequence(argument));
        let oid = sequence.map_or(ANY_SEQUENCE, |sequence| sequence.oid);
        self.found.findings.reads_literals |= argument.is_some();
        // The router brings the client's values to whichever shard runs these.
        if matches!(name, "currval" | "lastval") && !sequence.is_some_and(Relation::is_temporary) {
            return self.found.recalled.push(oid);
        }
        if name != "currval" {
            self.found.effects.merge(&Effects::advancing([oid]));
        }
        let is_home_only = |found: &Relation| found.sequence.is_some() && !found.is_spread();
        match name {
            _ if sequence.is_some_and(|sequence| !sequence.is_spread()) => self.pin_to_home(at),
            "nextval" if sequence.is_none() && self.context.catalog.relations().any(is_home_only) => {
                self.pin_to_home(at)
            }
            "nextval" => self.found.home_by_default.push(self.site(at)),
            _ => self.refuse(Error::refused(
                "setval inside a larger statement would move the sequence on one shard only",
                "Compute the value first, then run SELECT setval('sequence', value) by itself.",
            )),
        }
    }

    /// The sequence that a literal names, or that `pg_get_serial_sequence` of two literals does.
    fn sequence(&self, expr: &Expr) -> Option<&'a Relation> {
        let Context { catalog, search_path, .. } = self.context;
        let text = |expr| self.statement.string(constant_token(expr)?);
        let relation = |expr| {
            let name = QualifiedName::parse(&text(expr)?)?;
            catalog.relation(name.schema.as_deref(), &name.name, search_path)
        };
        match (&expr.kind, &expr.args[..]) {
            (ExprKind::Call(call), [table, column]) if call.name.is_built_in("pg_get_serial_sequence") => {
                let (table, column) = (relation(table)?, text(column)?);
                let owner = (table.oid, table.columns.iter().find(|own| own.name.as_bytes() == &*column)?.number);
                catalog.relations().find(|found| found.sequence.is_some_and(|options| options.owner == Some(owner)))
            }
            (ExprKind::Cast(_), [inner]) if matches!(inner.kind, ExprKind::Call(_)) => self.sequence(inner),
            _ => relation(expr),
        }
    }
}

/// Why code that sees one shard cannot stand for the whole database, if it cannot.
pub fn reach_refusal(behavior: &Behavior, what: impl Fn() -> String) -> Option<Error> {
    let reach = behavior.reach;
    let (problem, hint) = if reach.changes_schema {
        ("may change the schema", "Call it in a statement's own text, where the router can step through it.")
    } else if reach.touches().sharded {
        ("may use a sharded table", "Write it in SQL or PL/pgSQL, and call it in a query or a data change.")
    } else if reach.writes.reference {
        ("may write a reference table", "Send the write as a statement of its own, so that it reaches every copy.")
    } else {
        return None;
    };
    Some(Error::refused(format!("{} {problem}, and would see only one shard", what()), hint))
}

/// The token of a literal, a parameter, `true` or `false`, under any casts.
pub fn constant_token(expr: &Expr) -> Option<usize> {
    match (&expr.kind, &expr.args[..]) {
        (ExprKind::Value(at), _) => Some(*at),
        (ExprKind::Boolean, _) if expr.span.end == expr.span.start + 1 => Some(expr.span.start),
        (ExprKind::Cast(target), [inner]) if !target.has_modifier => constant_token(inner),
        _ => None,
    }
}

/// Any of a user's functions may.
fn may_return_set(function: &Function) -> bool {
    const PREFIXES: [&str; 6] = ["unnest", "generate_", "regexp_matches", "aclexplode", "pg_", "txid_snapshot_xip"];
    const WORDS: [&str; 6] = ["_to_table", "_array_elements", "_each", "_object_keys", "recordset", "_path_query"];
    let name = function.name.as_str();
    let is_listed = PREFIXES.iter().any(|prefix| name.starts_with(prefix))
        || WORDS.iter().any(|word| name.contains(word))
        || matches!(name, "ts_debug" | "ts_parse" | "ts_stat" | "ts_token_type");
    function.kind == FunctionKind::Plain && (is_listed || !function.is_built_in())
}

/// Calls that are syntax, and so not in the catalog.
fn is_grammar(name: &str) -> bool {
    matches!(name, "coalesce" | "nullif" | "greatest" | "least" | "grouping" | "user" | "xmlconcat")
        || ["current_", "localtime", "json"].iter().any(|prefix| name.starts_with(prefix))
}

/// Built-in functions that read the catalog or the server's state, of which clients see the home shard's.
fn takes_oids(name: &str) -> bool {
    let is_neutral = name.starts_with("pg_sleep") || matches!(name, "pg_notify" | "pg_typeof" | "pg_backend_pid");
    let prefixes = ["pg_", "to_reg", "has_", "format_type", "current_database", "current_catalog"];
    !is_neutral && (name.ends_with("_description") || prefixes.iter().any(|prefix| name.starts_with(prefix)))
}
