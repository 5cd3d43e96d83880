//! Bounds keys by the client's settings: `current_setting` in a condition, a key's default or a row security policy.
//!
//! These bounds are made only in a second analysis, for [`crate::SettingRoute`], so other plans never hold them.

use super::expr::key_type;
use super::graph::{Bound, Var};
use super::{Analysis, Binder, Literals, Scan};
use crate::Context;
use crate::footprint::{Keys, Purpose};
use crate::policy_checks;
use crate::value::{Form, Setting, Source, Value};
use shardwire_base::placement::KeyType;
use shardwire_catalog::{Policy, PolicyCommand, PolicyCondition, Relation};
use shardwire_sql::lexer::{Kind, OwnedStatement};
use shardwire_sql::parse::{self, Body, Expr, ExprKind, Query, Sublink};

/// With more checks than this, further policies confine nothing.
const MOST_CHECKS: usize = 200;

#[derive(Debug)]
pub struct SettingBounds<'a> {
    /// The command whose policies filter the tables that are being bound. `None` where they reject rows instead.
    pub command: Option<PolicyCommand>,
    /// The innermost view that is being bound.
    pub view: Option<&'a Relation>,
    /// The SQL of each [`Source::Check`].
    pub checks: Vec<String>,
}

impl Analysis<'_> {
    /// Whether an analysis with settings could find more.
    pub fn may_follow_settings(&self) -> bool {
        let may_follow = |scan: &Scan| match scan.purpose {
            _ if self.findings.reads_setting => true,
            Purpose::Find => !scan.relation.policies.is_empty(),
            Purpose::Store => {
                let default = scan.relation.key().and_then(|(_, key)| key.default.as_ref());
                default.is_some_and(|sql| sql.contains("current_setting"))
            }
        };
        self.scans.iter().any(may_follow)
    }
}

impl<'a> Binder<'a, '_> {
    /// Binds the target of a change under its command's policies.
    pub(super) fn under_command<T>(&mut self, command: Option<PolicyCommand>, bind: impl FnOnce(&mut Self) -> T) -> T {
        self.found.settings.iter_mut().for_each(|settings| settings.command = command);
        let bound = bind(self);
        self.found.settings.iter_mut().for_each(|settings| settings.command = Some(PolicyCommand::Select));
        bound
    }

    /// Returns the view that was being bound before.
    pub(super) fn enter_view(&mut self, view: Option<&'a Relation>) -> Option<&'a Relation> {
        std::mem::replace(&mut self.found.settings.as_mut()?.view, view)
    }

    /// The bound of an expression that is a setting's value, read as this type.
    pub(super) fn setting_bound(&self, expr: &Expr, of: KeyType) -> Option<Bound> {
        self.found.settings.as_ref()?;
        self.setting(expr, of).map(|setting| Bound::Keys(keys(Source::Setting(Box::new(setting)))))
    }

    /// For `key::text = current_setting(..)`. The text of a key reads back as that key.
    pub(super) fn text_bound(&self, column: &Expr, by: &Expr) -> Option<(Var, Bound)> {
        let (ExprKind::Cast(to), [inner]) = (&column.kind, &column.args[..]) else { return None };
        let var = self.var(inner).filter(|&var| self.is_keyed_pair(var, var))?;
        let is_text = !to.is_array && key_type(to) == Some(KeyType::Text);
        Some((var, self.setting_bound(by, KeyType::Text).filter(|_| is_text)?))
    }

    fn setting(&self, expr: &Expr, of: KeyType) -> Option<Setting> {
        match (&expr.kind, &expr.args[..]) {
            (ExprKind::Cast(to), [inner]) if !to.is_array && key_type(to) == Some(of) => self.setting(inner, of),
            (ExprKind::Subquery(Sublink::Scalar, query), _) => self.setting(only_item(query)?, of),
            (ExprKind::Call(call), [value, null_if]) if call.name.is_built_in("nullif") => {
                let inner = self.setting(value, KeyType::Text).filter(|inner| inner.null_if.is_none())?;
                Some(Setting { null_if: Some(self.text(null_if)?), ..inner }).filter(|_| self.is_built_in_equality())
            }
            (ExprKind::Call(call), [name, missing_ok @ ..]) if call.name.is_built_in("current_setting") => {
                let Context { catalog, search_path, .. } = self.context;
                let overloads = catalog.functions(call.name.schema.as_deref(), &call.name.name, search_path);
                // A NULL for `missing_ok` would make the value NULL.
                let is_given = |flag: &Expr| match flag.kind {
                    ExprKind::Value(at) => self.statement.kind(at) == Some(Kind::String),
                    _ => matches!(flag.kind, ExprKind::Boolean),
                };
                let is_plain = overloads.iter().all(|found| found.is_built_in()) && missing_ok.iter().all(is_given);
                Some(Setting { name: self.text(name).filter(|_| is_plain)?, null_if: None })
            }
            _ => None,
        }
    }

    /// A string or a parameter, under any casts to text.
    fn text(&self, expr: &Expr) -> Option<Source> {
        match (&expr.kind, &expr.args[..]) {
            (ExprKind::Value(at), _) if self.statement.kind(*at) != Some(Kind::Integer) => self.source(*at),
            (ExprKind::Cast(to), [inner]) if !to.is_array && key_type(to) == Some(KeyType::Text) => self.text(inner),
            _ => None,
        }
    }

    /// The bound of the keys that a table's default gives.
    pub(super) fn default_bound(&mut self, table: &Relation) -> Option<Bound> {
        self.found.settings.as_ref()?;
        let owned = OwnedStatement::new(&format!("SELECT {}", table.key()?.1.default.as_ref()?)).ok()?;
        let (statement, context) = (owned.statement(), Context { search_path: &[], ..self.context });
        let query = parse::parse(&statement).ok()?;
        Binder::new(context, &statement, Literals::ByValue, self.found)
            .setting_bound(only_item(&query)?, table.key_type?)
    }

    /// A row passes if the role is exempt, or if one permissive policy and all restrictive ones admit it.
    pub(super) fn apply_policies(&mut self, table: &Relation, key: Var) {
        let Some(settings) = self.found.settings.as_mut().filter(|settings| settings.checks.len() < MOST_CHECKS) else {
            return;
        };
        let (Some(command), Some((_, column)), view) = (settings.command, table.key(), settings.view) else { return };
        let applies = |policy: &&Policy| [PolicyCommand::All, command].contains(&policy.command);
        let policies = table.policies.iter().filter(applies);
        let policies: Vec<_> = policies.map(|policy| (policy, admitted(&policy.condition, column.number))).collect();
        if policies.len() > MOST_CHECKS || policies.iter().all(|(_, keys)| *keys == Keys::All) {
            return;
        }
        let mut any_if = |check: String| {
            let known = settings.checks.iter().position(|known| *known == check);
            settings.checks.extend(known.is_none().then_some(check));
            keys(Source::Check(known.unwrap_or(settings.checks.len() - 1)))
        };
        let (permissive, restrictive): (Vec<_>, Vec<_>) =
            policies.into_iter().partition(|(policy, _)| policy.is_permissive);
        // If the only permissive policy does not apply, no shard has a row to show.
        let is_alone = permissive.len() == 1;
        let permitted = permissive.into_iter().map(|(policy, keys)| match policy.is_public || is_alone {
            true => keys,
            false => Keys::AllOf([keys, any_if(policy_checks::applies(table, view, policy))].into()),
        });
        let mut conditions = vec![Keys::AnyOf(permitted.collect())];
        for (policy, keys) in restrictive.into_iter().filter(|(_, keys)| *keys != Keys::All) {
            let is_skipped = || any_if(format!("NOT {}", policy_checks::applies(table, view, policy)));
            conditions.push(Keys::AnyOf([keys].into_iter().chain((!policy.is_public).then(is_skipped)).collect()));
        }
        let passed =
            Keys::AnyOf([any_if(policy_checks::is_exempt(table, view)), Keys::AllOf(conditions.into())].into());
        self.found.graph.bound(key, Bound::Keys(passed));
    }
}

fn keys(source: Source) -> Keys {
    Keys::Value(Value { source, form: Form::Plain })
}

/// The expression of a `SELECT` that has nothing else.
fn only_item(query: &Query) -> Option<&Expr> {
    let Body::Select(select) = &query.body else { return None };
    let [item] = &select.items[..] else { return None };
    let has_rows =
        select.from.is_empty() && select.filter.is_none() && select.having.is_none() && select.group.is_none();
    (has_rows && !query.limit.is_set()).then_some(&item.expr)
}

/// The keys of the rows that a condition admits.
fn admitted(condition: &PolicyCondition, key: i16) -> Keys {
    let each = |parts: &[PolicyCondition]| parts.iter().map(|part| admitted(part, key)).collect::<Vec<_>>();
    let constant = |text: &Vec<u8>| Source::Constant(text[..].into());
    match condition {
        PolicyCondition::Equals(column, setting) if *column == key => keys(Source::Setting(Box::new(Setting {
            name: constant(&setting.name),
            null_if: setting.null_if.as_ref().map(constant),
        }))),
        PolicyCondition::And(parts) => Some(each(parts))
            .filter(|keys| keys.iter().any(|keys| *keys != Keys::All))
            .map_or(Keys::All, |keys| Keys::AllOf(keys.into())),
        PolicyCondition::Or(parts) => Some(each(parts))
            .filter(|keys| !keys.contains(&Keys::All))
            .map_or(Keys::All, |keys| Keys::AnyOf(keys.into())),
        _ => Keys::All,
    }
}
