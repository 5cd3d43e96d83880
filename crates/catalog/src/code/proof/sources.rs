//! Reads a `FROM` list, and follows its conditions from the known keys to each sharded table.

use std::ops::Range;

use super::Unproved;
use super::queries::{Proof, Prover, QueryOutput};
use super::scope::{ColumnPosition, FromColumn, FromItem, Part, QueryLevel, Scope, Value};
use super::variables::Variables;
use crate::code::Resolver;
use crate::phrases::QualifiedName;
use crate::{Relation, RelationKind};
use shardwire_sql::lexer::OwnedStatement;
use shardwire_sql::parse::{self, Alias, Condition, Expr, From, Join, JoinKind, Query, Table};

/// A view is not followed from deeper than this many queries, which bounds the stack.
const DEEPEST_VIEW: usize = 8;
/// How many steps a key is followed from one table to the next.
const LONGEST_CHAIN: usize = 64;
const ALL: Range<usize> = 0..usize::MAX;

/// The conditions that a query puts on its `FROM` items. Each range holds positions of those items.
#[derive(Default)]
pub struct Constraints<'q> {
    /// Each condition, with the sources that it can name and the sources whose rows it filters.
    conditions: Vec<(&'q Expr, Range<usize>, Range<usize>)>,
    /// Pairs of columns that `USING` makes equal. The first is in a source whose rows the join filters.
    copies: Vec<(ColumnPosition, ColumnPosition)>,
    /// The lateral subqueries and function calls, each with its position. They can refer to the sources before them.
    laterals: Vec<(Lateral<'q>, usize)>,
}

enum Lateral<'q> {
    Query(&'q Query),
    Calls(&'q [Expr]),
}

impl<'q> Constraints<'q> {
    pub fn filter(&mut self, condition: Option<&'q Expr>) {
        self.conditions.extend(condition.map(|condition| (condition, ALL, ALL)));
    }

    pub fn restrict(&mut self, condition: &'q Expr, restricted: Range<usize>) {
        self.conditions.push((condition, ALL, restricted));
    }
}

impl<'a> Prover<'_, 'a> {
    pub fn sources(&mut self) -> &mut Vec<FromItem> {
        &mut self.level().sources
    }

    fn level(&mut self) -> &mut QueryLevel {
        self.scope.levels.last_mut().expect("a query opens its level before it reads its sources")
    }

    pub fn add_from<'q>(&mut self, from: &'q From, constraints: &mut Constraints<'q>) -> Proof<()> {
        let position = self.sources().len();
        let (source, alias) = match from {
            From::Join(join) => return self.add_join(join, constraints),
            From::Table(table) => (self.table(table)?, &table.alias),
            From::Subquery { query, lateral: false, alias } => {
                self.level().visible = Some(0..0);
                let source = self.query(query)?.source;
                self.level().visible = None;
                (source, alias)
            }
            From::Subquery { query, alias, .. } => {
                constraints.laterals.push((Lateral::Query(query), position));
                (QueryOutput::unknown().source, alias)
            }
            From::Functions { calls, alias, .. } => {
                constraints.laterals.push((Lateral::Calls(calls), position));
                (QueryOutput::unknown().source, alias)
            }
        };
        self.add_source(source, alias.as_ref());
        Ok(())
    }

    pub fn add_source(&mut self, mut source: FromItem, alias: Option<&Alias>) {
        if let Some(alias) = alias {
            source.name.clone_from(&alias.name);
            source.rename(&alias.columns);
        }
        self.sources().push(source);
    }

    fn add_join<'q>(&mut self, join: &'q Join, constraints: &mut Constraints<'q>) -> Proof<()> {
        if join.alias.is_some() {
            return Err(Unproved::Unreadable("a join that has an alias".into()));
        }
        let start = self.sources().len();
        self.add_from(&join.left, constraints)?;
        let middle = self.sources().len();
        self.add_from(&join.right, constraints)?;
        let sources = self.sources();
        let end = sources.len();
        let (restricted, nullable) = match join.kind {
            JoinKind::Inner => (start..end, 0..0),
            JoinKind::Left => (middle..end, middle..end),
            JoinKind::Right => (start..middle, start..middle),
            JoinKind::Full => (0..0, start..end),
        };
        sources[nullable].iter_mut().for_each(|source| source.is_nullable = true);
        let columns = match &join.condition {
            Condition::None => Vec::new(),
            Condition::On(condition) => {
                constraints.conditions.push((condition, start..end, restricted.clone()));
                Vec::new()
            }
            Condition::Using { columns, .. } => columns.clone(),
            Condition::Natural => return Err(Unproved::Unreadable("a natural join".into())),
        };
        for column in columns {
            let find = |mut side: Range<usize>| {
                side.find_map(|at| {
                    Some((at, sources[at].position(&column).filter(|_| !sources[at].merged.contains(&column))?))
                })
            };
            if let (Some(left), Some(right)) = (find(start..middle), find(middle..end)) {
                let copies = [(left, right), (right, left)].into_iter();
                constraints.copies.extend(copies.filter(|(to, _)| restricted.contains(&to.0)));
            }
            let hidden = match join.kind {
                JoinKind::Inner | JoinKind::Left => middle..end,
                JoinKind::Right => start..middle,
                JoinKind::Full => start..end,
            };
            for source in &mut sources[hidden] {
                source.merged.push(column.clone());
                source.is_open |= join.kind == JoinKind::Full;
            }
        }
        Ok(())
    }

    fn table(&mut self, table: &Table) -> Proof<FromItem> {
        table.sample.iter().try_for_each(|argument| self.expr(argument))?;
        let name = &table.name.name;
        let is_bare = table.name.schema.is_none();
        let firing = self.firing.filter(|firing| is_bare && firing.is_transition_table(name));
        let source = match (self.ctes.iter().rfind(|(cte, _)| is_bare && cte == name), firing) {
            (Some((_, source)), _) => source.clone(),
            // Each shard fires a statement's trigger once, with its own part of the changed rows.
            (None, Some(firing)) => self.stored(firing.table, !firing.trigger.is_for_each_row()),
            (None, None) => self.relation(table, false)?,
        };
        Ok(FromItem { name: Some(name.clone()), ..source })
    }

    /// The relations that a name could mean, since a trigger runs under its caller's `search_path`.
    pub fn candidates(&self, table: &Table) -> Vec<&'a Relation> {
        let name = QualifiedName { schema: table.name.schema.clone(), name: table.name.name.clone() };
        Resolver(self.scope.catalog).relations(&name).collect()
    }

    pub fn relation(&mut self, table: &Table, is_covered: bool) -> Proof<FromItem> {
        let mut sources = Vec::new();
        for relation in self.candidates(table) {
            sources.push(match &relation.kind {
                _ if !relation.on_read.reach.touches().sharded => self.stored(relation, is_covered),
                RelationKind::View { definition, .. } => self.view(relation, definition)?,
                _ => return Err(Unproved::Unreadable(format!("a row security policy of {relation}"))),
            });
        }
        let keys = |source: &FromItem| -> Vec<_> {
            source.part.iter().flat_map(|part| &part.keys).map(|&at| (at, source.fields.get(at).cloned())).collect()
        };
        if sources
            .windows(2)
            .any(|pair| keys(&pair[0]) != keys(&pair[1]) || pair[0].part.is_some() != pair[1].part.is_some())
        {
            return Err(Unproved::Unreadable(format!("\"{}\", a name of differing tables", table.name.name)));
        }
        let both = |mut own: FromItem, other: FromItem| {
            for (field, other) in
                own.fields.iter_mut().zip(other.fields.iter().map(Some).chain(std::iter::repeat(None)))
            {
                if Some(&*field) != other {
                    *field = FromColumn::default();
                    own.is_open = true;
                }
            }
            FromItem { is_open: own.is_open || own.fields.len() != other.fields.len(), ..own }
        };
        let source = sources.into_iter().reduce(both).unwrap_or_else(|| QueryOutput::unknown().source);
        Ok(FromItem { name: Some(table.name.name.clone()), ..source })
    }

    fn stored(&self, table: &Relation, is_covered: bool) -> FromItem {
        let key = table.key().and_then(|(_, key)| table.column_position(&key.name));
        let part = key.map(|key| Part { table: table.name.clone(), keys: vec![key], is_covered });
        FromItem { fields: FromColumn::all_of(self.scope.catalog, table), part, ..FromItem::default() }
    }

    fn view(&mut self, view: &Relation, definition: &str) -> Proof<FromItem> {
        let unreadable = || Unproved::Unreadable(view.to_string());
        let depth = self.scope.levels.len();
        self.views_left = self.views_left.checked_sub(1).filter(|_| depth <= DEEPEST_VIEW).ok_or_else(unreadable)?;
        let owned = OwnedStatement::new(definition).map_err(|_| unreadable())?;
        let query = parse::parse(&owned.statement()).map_err(|_| unreadable())?;
        let (variables, levels) = (Variables::default(), (0..depth).map(|_| QueryLevel::default()).collect());
        let scope = Scope { catalog: self.scope.catalog, variables: &variables, code: owned.statement(), levels };
        let mut inner = Prover { views_left: self.views_left, ..Prover::new(scope, None) };
        let mut source = inner.query(&query)?.source;
        source.rename(&view.columns.iter().map(|column| column.name.clone()).collect::<Vec<_>>());
        self.views_left = inner.views_left;
        self.calls.append(&mut inner.calls);
        Ok(source)
    }

    /// Ties the innermost query's sources to known keys, and proves its conditions. Returns its driver, if it needs
    /// one.
    pub fn tie(&mut self, constraints: &Constraints) -> Proof<Option<Part>> {
        self.follow(constraints);
        let driver = self.driver();
        let candidates = self.sources().iter_mut().filter(|source| !source.is_nullable && source.untied().is_some());
        let chosen = candidates.min_by_key(|source| source.part.as_ref().is_some_and(|part| !part.is_covered));
        let part = chosen.and_then(|source| {
            let part = source.part.take()?;
            let keys = source.fields.iter_mut().enumerate().filter(|(at, _)| part.keys.contains(at));
            keys.for_each(|(_, key)| key.tie = Some(driver));
            Some(part)
        });
        self.follow(constraints);
        if let Some(part) = self.sources().iter().find_map(FromItem::untied) {
            return Err(part.unproved());
        }
        for (condition, visible, _) in &constraints.conditions {
            self.level().visible = Some(visible.clone());
            self.condition(condition)?;
        }
        for (lateral, position) in &constraints.laterals {
            self.level().visible = Some(0..*position);
            match lateral {
                Lateral::Query(query) => self.query(query)?.source.part.map_or(Ok(()), |part| Err(part.unproved()))?,
                Lateral::Calls(calls) => calls.iter().try_for_each(|call| self.expr(call))?,
            }
        }
        self.level().visible = None;
        // The rows that an outer join fills with NULLs have no key to be grouped or picked by.
        let nullable = self.sources().iter_mut().filter(|source| source.is_nullable);
        nullable
            .flat_map(|source| &mut source.fields)
            .filter(|field| field.tie == Some(driver))
            .for_each(|field| field.tie = None);
        Ok(part)
    }

    /// Marks each column that the constraints make equal to a known key.
    fn follow(&mut self, constraints: &Constraints) {
        for _ in 0..LONGEST_CHAIN {
            let mut implied = Vec::new();
            for (condition, visible, restricted) in &constraints.conditions {
                self.level().visible = Some(visible.clone());
                implied.extend(self.scope.implied(condition).into_iter().filter(|(at, _)| restricted.contains(&at.0)));
            }
            self.level().visible = None;
            let sources = self.sources();
            implied.extend(constraints.copies.iter().map(|&(to, from)| (to, sources[from.0].fields[from.1].value())));
            let mut has_changed = false;
            for ((source, position), value) in implied {
                let field = &mut sources[source].fields[position];
                if let Value::Key(key_type, tie) = value
                    && field.tie.is_none()
                    && field.key_type == Some(key_type)
                {
                    (field.tie, has_changed) = (Some(tie), true);
                }
            }
            if !has_changed {
                return;
            }
        }
    }
}
