//! Binds `FROM` lists and joins. An outer join's condition says nothing of the side that it keeps.

use std::ops::Range;

use super::Binder;
use super::expr::{key_type, unnested};
use super::graph::{Bound, Typing, Var};
use super::naming::expr_name;
use super::notes::{Field, Fields, LeafNote, SharedColumn, UseKind};
use super::scope::{Namespace, Visible};
use super::spread::{KeyColumn, Product, Spread};
use shardwire_base::placement::KeyType;
use shardwire_catalog::TypeKind;
use shardwire_sql::parse::{Alias, Condition, Expr, ExprKind, From, Join, JoinKind, Span, TypeName};

/// A bound item of `FROM`.
pub struct Rows {
    pub namespace: Namespace,
    pub product: Product,
    /// The tables that a condition on these rows may be applied to early: those that no outer join pads with NULLs.
    pub tables: Vec<usize>,
}

impl Rows {
    pub fn single(namespace: Namespace, spread: Spread) -> Self {
        Self { namespace, product: Product::of(spread), tables: Vec::new() }
    }
}

impl Binder<'_, '_> {
    /// Binds a list and its `WHERE`, after any rows that came before, and leaves all its names in scope.
    pub fn rows(&mut self, start: Var, first: Option<Rows>, list: &[From], filter: Option<&Expr>) -> Spread {
        let (mut product, mut tables) = (Product::default(), Vec::new());
        let mut add = |binder: &mut Self, rows: Rows| {
            binder.level.namespaces.push(rows.namespace);
            product.extend(rows.product);
            tables.extend(rows.tables);
        };
        first.into_iter().for_each(|rows| add(self, rows));
        for from in list {
            let rows = self.from(from);
            add(self, rows);
        }
        let own = start..self.found.graph.next();
        if let Some(filter) = filter {
            let Product { parts, equalities } = self.condition(filter, own.clone(), &tables);
            product.equalities.extend(equalities);
            self.notes.joined.insert(filter.span, product.spread(own.clone()));
            product.parts.extend(parts);
        }
        product.spread(own)
    }

    pub fn from(&mut self, from: &From) -> Rows {
        let start = self.found.graph.next();
        let rows = match from {
            From::Table(table) => {
                let alias = table.alias.as_ref().and_then(|alias| alias.name.as_ref());
                self.level.locked.next = self.level.locked.includes(alias.or(Some(&table.name.name)));
                let rows = self.table(table);
                self.level.locked.next = false;
                rows
            }
            From::Subquery { query, lateral, alias } => {
                self.level.locked.next =
                    self.level.locked.includes(alias.as_ref().and_then(|alias| alias.name.as_ref()));
                let hidden = if *lateral { 0 } else { self.level.namespaces.len() };
                let note = self.seeing_from(hidden, |binder| binder.input(query, binder.level.input_order));
                Rows::single(aliased(note.fields, alias.as_ref()), note.spread)
            }
            From::Functions { calls, alias, .. } => self.functions(calls, alias.as_ref()),
            From::Join(join) => return self.join(join),
        };
        rows.namespace.fields.vars().for_each(|var| self.found.graph.leave(var));
        let note = LeafNote {
            name: rows.namespace.relations.first().map(|relation| relation.name.clone()),
            has_alias: !matches!(from, From::Table(table) if table.alias.is_none()),
            fields: rows.namespace.fields.clone(),
            spread: rows.product.spread(start..self.found.graph.next()),
        };
        self.notes.leaves.insert(from.position(), note);
        rows
    }

    pub fn seeing_from<T>(&mut self, first_visible: usize, bind: impl FnOnce(&mut Self) -> T) -> T {
        let before = std::mem::replace(&mut self.level.visible_from, first_visible);
        let bound = bind(self);
        self.level.visible_from = before;
        bound
    }

    fn functions(&mut self, calls: &[Expr], alias: Option<&Alias>) -> Rows {
        let before = (self.level.demands.len(), self.notes.unrepeatable.len());
        self.seeing_from(0, |binder| binder.exprs(calls));
        let mut parts = self.level.demands.split_off(before.0);
        parts.extend((self.notes.unrepeatable.len() > before.1).then_some(Spread::Apart));

        let name = alias.and_then(|alias| alias.name.clone()).or_else(|| expr_name(calls.first()?).map(Into::into));
        let mut names = alias.map(|alias| alias.columns.clone()).unwrap_or_default();
        let arrays = match calls {
            [call] => unnested(call),
            _ => &[],
        };
        // Several arrays are padded with NULLs to the longest.
        let catalog = self.context.catalog;
        let is_one_column = |array: &&Expr| match &array.kind {
            ExprKind::Cast(TypeName { name, is_array: true, .. }) => catalog
                .type_named(name.schema.as_deref(), &name.name, self.context.search_path)
                .is_some_and(|element| element.kind == TypeKind::Base),
            _ => self.element_key_type(array).is_some(),
        };
        let columns = arrays.iter().take_while(is_one_column).count();
        let elements: Vec<Var> =
            arrays[..columns].iter().map(|array| self.elements_of(array).unwrap_or_else(|| self.untyped())).collect();
        self.found.findings.makes_nulls |= arrays.len() > 1;
        if names.is_empty() && (arrays.len(), elements.len()) == (1, 1) {
            names.extend(name.clone());
        }
        // `WITH ORDINALITY` adds a column, after the call or after the `)` of `ROWS FROM`.
        let is_numbered =
            |call: &Expr| (0..=2).any(|ahead| self.statement.is_word(call.span.end + ahead, "ordinality"));
        let is_open = arrays.is_empty() || columns < arrays.len() || calls.iter().any(is_numbered);
        if !is_open {
            names.resize(columns, "unnest".into());
        }
        let field =
            |(at, name)| Field { name: Some(name), var: elements.get(at).copied().unwrap_or_else(|| self.untyped()) };
        let fields = Fields { list: names.into_iter().enumerate().map(field).collect(), is_open };
        let product = Product { parts, equalities: Vec::new() };
        Rows { namespace: Namespace::single(None, name, fields), product, tables: Vec::new() }
    }

    fn element_key_type(&self, array: &Expr) -> Option<KeyType> {
        match &array.kind {
            ExprKind::Cast(target) => key_type(target),
            ExprKind::Array => self.common_key_type(&array.args.iter().collect::<Vec<_>>()),
            _ => None,
        }
    }

    pub fn elements_of(&mut self, array: &Expr) -> Option<Var> {
        let of = self.element_key_type(array)?;
        let bound = self.elements(array, of)?;
        let var = self.keyed(Some(of));
        self.found.graph.bound(var, bound);
        Some(var)
    }

    fn join(&mut self, join: &Join) -> Rows {
        let (start, first_namespace) = (self.found.graph.next(), self.level.namespaces.len());
        let left = self.from(&join.left);
        self.level.namespaces.push(left.namespace);
        let middle = self.found.graph.next();
        let right = self.from(&join.right);
        self.level.namespaces.push(right.namespace);
        let end = self.found.graph.next();

        let both = || [&left.tables[..], &right.tables].concat();
        let (filtered, filterable, kept) = match join.kind {
            JoinKind::Inner => (start..end, both(), both()),
            JoinKind::Left => (middle..end, right.tables, left.tables),
            JoinKind::Right => (start..middle, left.tables, right.tables),
            JoinKind::Full => (end..end, Vec::new(), Vec::new()),
        };
        self.found.findings.makes_nulls |= join.kind != JoinKind::Inner;
        let mut condition = match &join.condition {
            Condition::On(on) => self.seeing_from(first_namespace, |b| b.condition(on, filtered.clone(), &filterable)),
            _ => Product::default(),
        };
        let right_names = self.level.namespaces.pop().unwrap_or_default();
        let left_names = self.level.namespaces.pop().unwrap_or_default();
        let (shared, is_sure) = self.shared_columns(join, &left_names.fields, &right_names.fields);
        let is_listed = |name: &str| [&left_names, &right_names].iter().all(|side| side.fields.named(name).is_some());
        if is_sure && shared.iter().all(|column| is_listed(&column.name)) {
            self.notes.shared_columns.insert(join.right.position(), shared.clone());
        }
        for column in &shared {
            self.equate(column, &filtered, &mut condition);
        }
        for (a, b) in condition.equalities.iter().flat_map(|&(a, b)| [(a, b), (b, a)]) {
            let is_across = |kept, padded| (start..middle).contains(&kept) && (middle..end).contains(&padded);
            let is_outer = match join.kind {
                JoinKind::Inner => false,
                JoinKind::Left => is_across(a, b),
                JoinKind::Right => is_across(b, a),
                JoinKind::Full => is_across(a, b) || is_across(b, a),
            };
            self.level.outer_equalities.extend(is_outer.then_some((a, b)));
        }
        let sides = [(left.product, start..middle), (right.product, middle..end)];
        let product = join_product(join.kind, sides, condition, &shared);
        let namespace = join_namespace(join, [left_names, right_names], &shared, is_sure);
        if join.alias.as_ref().is_some_and(|alias| !alias.columns.is_empty()) {
            // Its list names columns by position, so none may be left out.
            let depth = self.depth();
            namespace.fields.vars().for_each(|var| self.note_use(Span::default(), Some(var), depth, UseKind::Part));
        }
        // Under an alias, the tables' own names are hidden, and a condition could not be moved to them.
        let is_aliased = join.alias.is_some() || matches!(join.condition, Condition::Using { alias: Some(_), .. });
        Rows { namespace, product, tables: if is_aliased { Vec::new() } else { kept } }
    }

    /// The columns of `USING` or `NATURAL`, and whether those are surely all.
    fn shared_columns(&mut self, join: &Join, left: &Fields, right: &Fields) -> (Vec<SharedColumn>, bool) {
        let listed = match &join.condition {
            Condition::Using { columns, .. } => columns.len(),
            Condition::Natural => left.list.len(),
            _ => 0,
        };
        let names: Vec<String> = match &join.condition {
            _ if !self.may_search((listed + 1) * (listed + left.list.len() + right.list.len())) => Vec::new(),
            Condition::Using { columns, .. } => columns.clone(),
            Condition::Natural if left.has_unknown_names() || right.has_unknown_names() => {
                let depth = self.depth();
                left.vars()
                    .chain(right.vars())
                    .for_each(|var| self.note_use(Span::default(), Some(var), depth, UseKind::Part));
                return (Vec::new(), false);
            }
            Condition::Natural => left
                .list
                .iter()
                .filter_map(|field| field.name.clone())
                .filter(|name| right.named(name).is_some())
                .collect(),
            _ => Vec::new(),
        };
        let share = |name: String| {
            let [left, right] = [left, right].map(|side| side.named(&name).unwrap_or_else(|| self.untyped()));
            [left, right]
                .into_iter()
                .for_each(|var| self.note_use(Span::default(), Some(var), self.depth(), UseKind::Part));
            SharedColumn { merged: self.merged(join.kind, left, right), name, left, right }
        };
        (names.into_iter().map(share).collect(), true)
    }

    fn merged(&mut self, kind: JoinKind, left: Var, right: Var) -> Var {
        let graph = &mut self.found.graph;
        let sides = match kind {
            JoinKind::Inner | JoinKind::Left => vec![left],
            JoinKind::Right => vec![right],
            JoinKind::Full => vec![left, right],
        };
        let is_same_type = graph.typing(left) == graph.typing(right) && graph.typing(left).oid != 0;
        if let (true, &[side]) = (is_same_type, &sides[..]) {
            return side;
        }
        let key_type = graph.key_type(left).filter(|_| graph.are_comparable(left, right));
        let merged = graph.add(Typing { key_type, ..Typing::default() });
        if key_type.is_some() {
            sides.iter().for_each(|&side| graph.link(side, merged));
            graph.bound(merged, Bound::any_of(sides.into_iter().map(Bound::Var).collect()));
        }
        merged
    }

    fn equate(&mut self, column: &SharedColumn, filtered: &Range<Var>, condition: &mut Product) {
        if !self.is_keyed_pair(column.left, column.right) {
            return;
        }
        condition.equalities.push((column.left, column.right));
        self.notes.keyed_using.insert((column.left, column.right));
        for (var, by) in [(column.left, column.right), (column.right, column.left)] {
            if filtered.contains(&var) {
                self.found.graph.link(var, by);
            }
        }
    }
}

fn join_product(
    kind: JoinKind,
    sides: [(Product, Range<Var>); 2],
    mut condition: Product,
    shared: &[SharedColumn],
) -> Product {
    let own = sides[0].1.start..sides[1].1.end;
    let is_equated = |column: &&SharedColumn| condition.equalities.contains(&(column.left, column.right));
    let shared: Vec<&SharedColumn> = shared.iter().filter(is_equated).collect();
    let [left, right] = sides;
    let ((kept, kept_vars), (other, other_vars)) = if kind == JoinKind::Right { (right, left) } else { (left, right) };
    if kind == JoinKind::Inner {
        condition.equalities.extend(shared.iter().map(|column| (column.merged, column.left)));
        condition.extend(kept);
        condition.extend(other);
        return condition;
    }
    let kept = kept.spread(kept_vars);
    let kept_key = |column: &SharedColumn| kept.key(if kind == JoinKind::Right { column.right } else { column.left });
    let mut merged_keys: Vec<Option<KeyColumn>> = shared.iter().map(|column| kept_key(column)).collect();
    let mut spread = if kind == JoinKind::Full {
        let other = other.spread(other_vars);
        for (key, column) in merged_keys.iter_mut().zip(&shared) {
            let pair = key.zip(other.key(column.right)).filter(|(a, b)| a.colo == b.colo);
            *key = pair.map(|(a, b)| KeyColumn { is_never_null: a.is_never_null && b.is_never_null, ..a });
        }
        kept.full_join(other, condition, own)
    } else {
        condition.extend(other);
        kept.left_join(&condition, other_vars, own)
    };
    if let Spread::Split(keys) = &mut spread {
        let pairs = merged_keys.into_iter().zip(shared);
        keys.extend(pairs.filter_map(|(key, column)| Some(KeyColumn { var: column.merged, ..key? })));
    }
    Product::of(spread)
}

fn join_namespace(join: &Join, sides: [Namespace; 2], shared: &[SharedColumn], is_sure: bool) -> Namespace {
    let list = shared.iter().map(|column| Field { name: Some(column.name.clone()), var: column.merged }).collect();
    let mut joined = Namespace { relations: Vec::new(), fields: Fields { list, is_open: !is_sure } };
    if let Condition::Using { alias: Some(name), .. } = &join.condition {
        joined.relations.push(Visible { schema: None, name: name.clone(), fields: joined.fields.clone() });
    }
    for mut side in sides {
        side.fields
            .list
            .retain(|field| is_sure && !shared.iter().any(|column| Some(&column.name) == field.name.as_ref()));
        joined.fields.extend(side.fields);
        joined.relations.extend(side.relations);
    }
    match &join.alias {
        Some(alias) => aliased(joined.fields, Some(alias)),
        None => joined,
    }
}

fn aliased(mut fields: Fields, alias: Option<&Alias>) -> Namespace {
    fields.rename(alias.map_or(&[], |alias| &alias.columns));
    Namespace::single(None, alias.and_then(|alias| alias.name.clone()), fields)
}
