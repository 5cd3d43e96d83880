//! Resolves names to columns by Postgres's rules. A name that might mean two things resolves to nothing.

use super::Binder;
use super::graph::Var;
use super::notes::{Fields, Use, UseKind};
use super::order::Order;
use super::spread::Spread;
use shardwire_catalog::RelationKind;
use shardwire_sql::parse::Span;

pub const SYSTEM_COLUMNS: [&str; 6] = ["ctid", "tableoid", "xmin", "xmax", "cmin", "cmax"];

/// One query that is being bound.
#[derive(Debug, Default)]
pub struct Level {
    pub namespaces: Vec<Namespace>,
    /// Namespaces before this one are hidden, as they are from a join's condition or a subquery that is not lateral.
    pub visible_from: usize,
    /// What evaluating the expressions bound so far takes: their subqueries, mostly.
    pub demands: Vec<Spread>,
    pub has_aggregates: bool,
    pub locked: Locked,
    pub input_order: Order,
    /// The columns that outer joins equate: one of a side that is kept, and one of a side that is padded with NULLs.
    pub outer_equalities: Vec<(Var, Var)>,
    /// For each window call: the window that it builds on, and the plain columns that it is partitioned by.
    pub windows: Vec<(Option<String>, Vec<Var>)>,
}

/// The items of `FROM` whose rows a query locks.
#[derive(Debug, Default)]
pub struct Locked {
    pub all: bool,
    pub named: Vec<String>,
    /// Whether that includes the table or subquery that is bound next.
    pub next: bool,
}

impl Locked {
    pub fn includes(&self, name: Option<&String>) -> bool {
        self.all || name.is_some_and(|name| self.named.contains(name))
    }
}

/// What an item of `FROM` lets a name mean.
#[derive(Debug, Default)]
pub struct Namespace {
    pub relations: Vec<Visible>,
    /// What an unqualified name or `*` sees.
    pub fields: Fields,
}

#[derive(Debug)]
pub struct Visible {
    /// Set for a table without an alias.
    pub schema: Option<String>,
    pub name: String,
    pub fields: Fields,
}

impl Namespace {
    pub fn single(schema: Option<String>, name: Option<String>, fields: Fields) -> Self {
        let relations = name.map(|name| Visible { schema, name, fields: fields.clone() }).into_iter().collect();
        Self { relations, fields }
    }
}

impl Level {
    fn visible(&self) -> &[Namespace] {
        self.namespaces.get(self.visible_from..).unwrap_or_default()
    }

    pub fn column(&self, name: &str) -> Option<Var> {
        self.visible().iter().find_map(|namespace| namespace.fields.named(name))
    }

    /// Whether the name could be a column that is not listed.
    pub fn may_hide(&self, name: &str) -> bool {
        let is_system = SYSTEM_COLUMNS.contains(&name);
        self.visible().iter().any(|namespace| is_system || namespace.fields.has_unknown_names())
    }

    fn relation(&self, qualifiers: &[String]) -> Option<&Visible> {
        let (name, schemas) = qualifiers.split_last()?;
        let mut relations = self.visible().iter().flat_map(|namespace| &namespace.relations);
        relations.find(|found| found.name == *name && schemas.last().is_none_or(|s| found.schema.as_ref() == Some(s)))
    }
}

impl Binder<'_, '_> {
    pub fn depth(&self) -> usize {
        self.levels.len()
    }

    pub fn note_use(&mut self, span: Span, var: Option<Var>, level: usize, kind: UseKind) {
        self.outermost = self.outermost.min(level);
        self.notes.uses.push(Use { span, var, level, kind });
        if let Some(var) = var.filter(|_| kind == UseKind::Value) {
            self.notes.columns.insert(span.start, var);
        }
    }

    /// From the innermost outward, with their depths.
    fn scopes(&self) -> impl Iterator<Item = (usize, &Level)> {
        std::iter::once((self.depth(), &self.level)).chain(self.levels.iter().enumerate().rev())
    }

    pub fn names_in_scope(&self) -> usize {
        self.scopes().flat_map(|(_, level)| level.visible()).map(|namespace| namespace.fields.list.len() + 1).sum()
    }

    fn relation(&self, qualifiers: &[String]) -> Option<(usize, &Fields)> {
        self.scopes().find_map(|(depth, level)| Some((depth, &level.relation(qualifiers)?.fields)))
    }

    pub fn column(&mut self, parts: &[String], span: Span) {
        let Some((name, qualifiers)) = parts.split_last() else { return };
        if !self.may_search(self.names_in_scope()) {
            return;
        }
        if qualifiers.is_empty() {
            return self.unqualified(name, span);
        }
        let Some((depth, fields)) = self.relation(qualifiers) else {
            // Perhaps `old` or `new`, or a function whose name we missed.
            return self.note_use(span, None, 0, UseKind::Unsure);
        };
        let var = fields.named(name);
        if var.is_none() && !fields.has_unknown_names() && !SYSTEM_COLUMNS.contains(&name.as_str()) {
            // `t.f` calls `f(t)`.
            self.call_by_name(name, span.start);
            self.whole_row(qualifiers, span, UseKind::Part);
        }
        self.note_use(span, var, depth, UseKind::Value);
    }

    fn unqualified(&mut self, name: &str, span: Span) {
        let (mut candidates, mut found) = (Vec::new(), None);
        for (depth, level) in self.scopes() {
            found = level.column(name);
            if found.is_some() || level.may_hide(name) {
                candidates.push(depth);
            }
            if found.is_some() || (!candidates.is_empty() && SYSTEM_COLUMNS.contains(&name)) {
                break;
            }
        }
        let alone = [name.to_owned()];
        if let Some((depth, _)) = self.relation(&alone).filter(|_| found.is_none()) {
            self.whole_row(&alone, span, UseKind::Part);
            if candidates.is_empty() {
                self.note_row_value(&alone, span);
            }
            candidates.push(depth);
        }
        candidates.dedup();
        match candidates[..] {
            [depth] => self.note_use(span, found, depth, UseKind::Value),
            _ => self.note_use(span, found, candidates.into_iter().min().unwrap_or(self.depth()), UseKind::Unsure),
        }
    }

    /// The key in `Notes::tables` of the table that a system column with these qualifiers belongs to.
    pub fn table_of_system_column(&self, qualifiers: &[String]) -> Option<usize> {
        let table = |fields: &Fields| {
            let vars = fields.vars().next().map(|first| first..Var(first.0 + fields.list.len()))?;
            let (&at, note) = self.notes.tables.iter().find(|(_, note)| note.vars == vars)?;
            (!matches!(note.relation.kind, RelationKind::View { .. })).then_some(at)
        };
        if !qualifiers.is_empty() {
            return table(self.relation(qualifiers)?.1);
        }
        // The tables inside a join do not show theirs without a qualifier.
        let namespaces = self.scopes().flat_map(|(_, level)| level.visible());
        namespaces.filter(|it| it.relations.len() == 1).find_map(|namespace| table(&namespace.fields))
    }

    /// Notes that the text stands for a relation's row as one value.
    pub fn note_row_value(&mut self, qualifiers: &[String], span: Span) {
        let first = self.relation(qualifiers).and_then(|(_, fields)| fields.vars().next());
        if let Some((first, name)) = first.zip(qualifiers.last()) {
            self.notes.row_values.entry((first, name.clone())).or_default().push(span);
        }
    }

    /// Uses every column of a relation, or of the whole `FROM` list without qualifiers.
    pub fn whole_row(&mut self, qualifiers: &[String], span: Span, kind: UseKind) -> Fields {
        if self.is_spent() {
            return Fields::default();
        }
        let (depth, fields) = if qualifiers.is_empty() {
            let mut fields = Fields::default();
            self.level.visible().iter().for_each(|namespace| fields.extend(namespace.fields.clone()));
            (self.depth(), fields)
        } else {
            let unknown = (0, Fields { list: Vec::new(), is_open: true });
            self.relation(qualifiers).map_or(unknown, |(depth, fields)| (depth, fields.clone()))
        };
        fields.vars().for_each(|var| self.note_use(span, Some(var), depth, kind));
        if fields.is_open {
            self.note_use(span, None, depth, UseKind::Unsure);
        }
        self.spend(fields.list.len());
        fields
    }
}
