//! Builds `FROM` and `WHERE`: scans, filters and joins.

use std::rc::Rc;

use foldhash::HashSet;

use super::build::Builder;
use super::expr::Holes;
use super::{Conjunct, Expr, Leaf, Piece, Relation, RelationKind, Source, Vars, View};
use crate::Context;
use crate::bind::{Field, LeafNote, SYSTEM_COLUMNS, SharedColumn, TableNote, Var};
use shardwire_base::error::{Error, Result};
use shardwire_base::type_oid;
use shardwire_catalog::RelationKind as Stored;
use shardwire_sql::parse::{self as ast, JoinKind, Span};
use shardwire_sql::quote;

impl<'a> Builder<'a, '_> {
    pub(super) fn input(&mut self, select: &ast::Select, query: &ast::Query, is_opaque: bool) -> Result<Relation> {
        let locks = &query.locks;
        let (mut items, mut conjuncts) = (Vec::new(), Vec::new());
        if is_opaque && !select.from.is_empty() {
            let mut holes = Holes::new();
            select.from.iter().try_for_each(|from| self.opaque_from(from, locks, &mut holes))?;
            let end = select.filter.as_ref().map_or(select.rows_span.end, |filter| filter.span.start - 1);
            let text = self.template(Span::new(select.rows_span.start, end), holes);
            let own = self.notes.uses_in(query.span).iter().filter(|used| used.level == self.level());
            let columns = own.filter_map(|used| self.column_of(used)).collect();
            items.push(Relation { kind: RelationKind::AsWritten(text), columns, lateral: Vars::new() });
        } else {
            select.from.iter().try_for_each(|from| self.inner_join(from, locks, &mut items, &mut conjuncts))?;
        }
        conjuncts.extend(self.conjuncts(select.filter.as_ref())?);
        Ok(self.joined(RelationKind::Inner { items, conjuncts }))
    }

    /// Finds the holes in an item of `FROM` that stays as it is written.
    pub(super) fn opaque_from(&mut self, from: &ast::From, locks: &[ast::Lock], holes: &mut Holes) -> Result<()> {
        let span = match from {
            ast::From::Table(table) => table.span,
            ast::From::Functions { span, .. } => *span,
            ast::From::Subquery { query, lateral, alias } => Span::new(
                query.span.start - 1 - usize::from(*lateral),
                alias.as_ref().map_or(query.span.end + 1, |alias| alias.span.end),
            ),
            ast::From::Join(join) => {
                self.opaque_from(&join.left, locks, holes)?;
                self.opaque_from(&join.right, locks, holes)?;
                return match &join.condition {
                    ast::Condition::On(on) => self.holes(on, false, holes),
                    _ => Ok(()),
                };
            }
        };
        // A function is lateral without the keyword, and what replaces it is not lateral at all.
        let start = span.start - usize::from(self.statement.is_word(span.start.wrapping_sub(1), "lateral"));
        let leaf = Rc::new(self.leaf(from, locks, true)?);
        holes.push((Span::new(start, span.end), Piece::Leaf { leaf, is_colocated: false }));
        Ok(())
    }

    /// Adds an item of `FROM` to a list of relations that are joined by inner joins.
    fn inner_join(
        &mut self,
        from: &ast::From,
        locks: &[ast::Lock],
        items: &mut Vec<Relation>,
        conjuncts: &mut Vec<Conjunct>,
    ) -> Result<()> {
        let ast::From::Join(join) = from else {
            let leaf = self.leaf(from, locks, false)?;
            let columns = leaf.columns.iter().chain(&leaf.row).map(|column| column.0).collect();
            items.push(Relation { columns, lateral: leaf.lateral(), kind: RelationKind::Leaf(Rc::new(leaf)) });
            return Ok(());
        };
        if join.kind == JoinKind::Inner {
            self.inner_join(&join.left, locks, items, conjuncts)?;
            self.inner_join(&join.right, locks, items, conjuncts)?;
            conjuncts.extend(self.condition(join)?);
            return Ok(());
        }
        let mut side = |from: &ast::From| {
            let (mut items, mut conjuncts) = (Vec::new(), Vec::new());
            self.inner_join(from, locks, &mut items, &mut conjuncts)?;
            let only = items.pop_if(|_| !matches!(from, ast::From::Join(join) if join.kind == JoinKind::Inner));
            Ok::<_, Error>(Box::new(only.unwrap_or_else(|| self.joined(RelationKind::Inner { items, conjuncts }))))
        };
        let (mut left, mut right) = (side(&join.left)?, side(&join.right)?);
        if join.kind == JoinKind::Right {
            std::mem::swap(&mut left, &mut right);
        }
        let on = self.condition(join)?;
        items.push(self.joined(RelationKind::Outer { left, right, is_full: join.kind == JoinKind::Full, on }));
        Ok(())
    }

    fn joined(&self, kind: RelationKind) -> Relation {
        let (inputs, conjuncts): (Vec<&Relation>, &[Conjunct]) = match &kind {
            RelationKind::Inner { items, conjuncts } => (items.iter().collect(), conjuncts),
            RelationKind::Outer { left, right, on, .. } => (vec![left, right], on),
            RelationKind::Leaf(_) | RelationKind::AsWritten(_) => (Vec::new(), &[]),
        };
        let columns: Vars = inputs.iter().flat_map(|input| &input.columns).copied().collect();
        let used = inputs
            .iter()
            .flat_map(|input| &input.lateral)
            .chain(conjuncts.iter().flat_map(|conjunct| &conjunct.expr.columns));
        let lateral = used.copied().filter(|&var| !self.shared.is_computable(var, &columns)).collect();
        Relation { kind, columns, lateral }
    }

    fn condition(&mut self, join: &ast::Join) -> Result<Vec<Conjunct>> {
        if let ast::Condition::On(on) = &join.condition {
            return self.conjuncts(Some(on));
        }
        let shared = self.notes.shared_columns.get(&join.right.position()).into_iter().flatten();
        Ok(shared.map(|column| self.share(column, join.kind)).collect())
    }

    /// Defines a column of `USING`, and returns its condition.
    fn share(&mut self, column: &SharedColumn, kind: JoinKind) -> Conjunct {
        let &SharedColumn { left, right, merged, .. } = column;
        let is_keyed = self.notes.keyed_using.contains(&(left, right));
        let (kept, other) = if kind == JoinKind::Right { (right, left) } else { (left, right) };
        if merged != kept {
            let cast = self.common_type(left, right).filter(|_| is_keyed && kind != JoinKind::Full);
            let definition = match cast {
                Some(name) => Expr::around(&["", &format!("::pg_catalog.{name}")], &[kept]),
                None => Expr::around(&["COALESCE(", ",", ")"], &[kept, other]),
            };
            self.shared.definitions.insert(merged, definition);
            if is_keyed && kind != JoinKind::Full {
                let equivalent = self.equivalent(kept);
                self.shared.equivalents.insert(merged, equivalent);
            }
        }
        let (left, right) = if is_keyed { (self.equivalent(left), self.equivalent(right)) } else { (left, right) };
        Conjunct {
            expr: Expr::around(&["", "=", ""], &[left, right]),
            equalities: is_keyed.then_some((left, right)).into_iter().collect(),
            is_equality: true,
            is_comparison: true,
        }
    }

    /// The type that Postgres gives a column of `USING` whose sides are keys of known types.
    fn common_type(&self, left: Var, right: Var) -> Option<&'static str> {
        let (left, right) = (self.graph.typing(left), self.graph.typing(right));
        match (left.oid, right.oid) {
            _ if left.collation != right.collation => None,
            (type_oid::TEXT, type_oid::VARCHAR) => Some("text"),
            (type_oid::VARCHAR, type_oid::TEXT) => Some("varchar"),
            (type_oid::INT8, type_oid::INT2 | type_oid::INT4) | (type_oid::INT2 | type_oid::INT4, type_oid::INT8) => {
                Some("int8")
            }
            _ => None,
        }
    }

    fn leaf(&mut self, from: &ast::From, locks: &[ast::Lock], is_opaque: bool) -> Result<Leaf> {
        let at = from.position();
        let note = self.notes.leaves.get(&at).ok_or_else(|| Error::internal("a table was not bound"))?;
        let (table, stored) = match from {
            ast::From::Table(table) => (Some(table), self.notes.tables.get(&at)),
            _ => (None, None),
        };
        let source = self.source(from, note, stored)?;
        let name = match &note.name {
            Some(name) if is_opaque || self.has_unique_name(name) => quote::name(name),
            _ => format!("\"#t{}\"", self.graph.add(Default::default()).0),
        };
        let (alias, columns) = self.aliased(from, note, &name, is_opaque, &source);
        let row = stored.zip(note.name.clone()).and_then(|(stored, name)| {
            let span = self.notes.row_values.get(&(stored.vars.start, name))?.first()?;
            Some((*self.row_values.get(span)?, stored.relation.sql()))
        });
        let is_locked = |lock: &&ast::Lock| {
            matches!(source, Source::Table { .. } | Source::Subquery(_) | Source::View(_))
                && (lock.tables.is_empty() || note.name.as_ref().is_some_and(|name| lock.tables.contains(name)))
        };
        let locks = locks.iter().filter(is_locked).map(|lock| self.lock_of(lock, &name)).collect();
        let is_table = matches!(source, Source::Table { .. });
        Ok(Leaf {
            positions: note.fields.vars().filter(|_| !note.fields.is_open).collect(),
            filters: stored.filter(|_| is_table).map_or_else(Vec::new, |stored| self.filters(stored, is_opaque)),
            spread: if is_table { note.spread.clone() } else { self.trusted(Some(&note.spread)) },
            system_column: stored
                .filter(|_| is_opaque && table.is_some())
                .and_then(|stored| self.system_column(stored)),
            source,
            name,
            alias,
            columns,
            row,
            locks,
        })
    }

    fn source(&mut self, from: &ast::From, note: &LeafNote, stored: Option<&TableNote<'a>>) -> Result<Source> {
        let table = match from {
            ast::From::Table(table) => table,
            ast::From::Subquery { query, .. } => {
                return self.query(query, note.spread.is_split()).map(Source::Subquery);
            }
            ast::From::Functions { calls, span, .. } => return self.clause(*span, calls).map(Source::Function),
            ast::From::Join(_) => return Err(Error::internal("a join was taken for a table")),
        };
        if let Some(cte) = self.cte_at(table.name_span.start) {
            return Ok(Source::Cte(cte));
        }
        if let Some(view) =
            stored.filter(|stored| !stored.spread.is_split()).map(|stored| self.view(stored)).transpose()?.flatten()
        {
            return Ok(Source::View(view));
        }
        let sample =
            Span::new(table.alias.as_ref().map_or(table.name_span.end, |alias| alias.span.end), table.span.end);
        let mut sample = self.clause(sample, &table.sample)?;
        sample.is_volatile = !self.notes.is_repeatable(table.span);
        Ok(Source::Table {
            name: self.slice(table.name_span).into(),
            label: table.name.name.clone(),
            sample,
            footprint: self.footprint(table.name_span),
            has_unique_ctids: stored
                .is_some_and(|it| it.relation.kind == Stored::Table && it.relation.children.is_empty()),
        })
    }

    /// The definition of a view that reads a sharded table.
    fn view(&mut self, note: &TableNote<'a>) -> Result<Option<View>> {
        let (Some(bound), relation) = (note.view.as_ref().filter(|_| !note.scans.is_empty()), note.relation) else {
            return Ok(None);
        };
        let context = Context { search_path: &[], ..self.context };
        let mut builder =
            Builder::new(context, bound.text.statement(), &bound.notes, self.graph, self.shared, self.trust);
        let query = builder.query(&bound.query, false)?;
        self.reads_clock |= builder.reads_clock;
        let mut used: Vec<usize> =
            self.notes.uses_of(&note.vars).filter_map(|used| Some(used.var?.0 - note.vars.start.0)).collect();
        used.dedup();
        let columns: Vec<String> =
            used.into_iter().filter_map(|at| Some(quote::name(&relation.columns.get(at)?.name))).collect();
        Ok(Some(View {
            schema: relation.schema.clone(),
            name: relation.name.clone(),
            query,
            is_security_invoker: matches!(relation.kind, Stored::View { security_invoker: true, .. }),
            is_security_barrier: matches!(relation.kind, Stored::View { security_barrier: true, .. }),
            has_row_security: note.has_row_security,
            check: format!("SELECT {} FROM {} WHERE false", columns.join(", "), relation.sql()),
        }))
    }

    /// The clause that names a leaf, and the names of the columns that are used.
    fn aliased(
        &self,
        from: &ast::From,
        note: &LeafNote,
        name: &str,
        is_opaque: bool,
        source: &Source,
    ) -> (String, Vec<(Var, String)>) {
        let fields = &note.fields.list;
        let mut seen = HashSet::default();
        let are_distinct = fields.iter().all(|field| field.name.as_ref().is_some_and(|name| seen.insert(name)));
        let renames = !is_opaque && !are_distinct && !note.fields.is_open && !matches!(source, Source::Function(_));
        let column = |field: &Field| match &field.name {
            Some(name) if !renames => quote::name(name),
            _ => format!("\"#{}\"", field.var.0),
        };
        let given = match from {
            ast::From::Table(ast::Table { alias, .. }) | ast::From::Subquery { alias, .. } => {
                alias.as_ref().map_or(&[][..], |alias| &alias.columns)
            }
            _ => &[],
        };
        let listed: Vec<String> = match renames || matches!(source, Source::View(_)) {
            true => fields.iter().map(column).collect(),
            false => given.iter().map(|name| quote::name(name)).collect(),
        };
        let keeps_own_name =
            matches!(source, Source::Table { label, .. } if !note.has_alias && quote::name(label) == name);
        let alias = match source {
            Source::Function(_) => String::new(),
            _ if !listed.is_empty() => format!("AS {name}({})", listed.join(", ")),
            _ if keeps_own_name => String::new(),
            _ => format!("AS {name}"),
        };
        let is_used = |var: Var| {
            let only = var..Var(var.0 + 1);
            self.notes.uses_of(&only).any(|used| is_opaque || !self.row_values.contains_key(&used.span))
        };
        (alias, fields.iter().filter(|field| is_used(field.var)).map(|field| (field.var, column(field))).collect())
    }

    /// A locking clause for one table.
    fn lock_of(&self, lock: &ast::Lock, name: &str) -> String {
        let Span { start, end } = lock.span;
        let strength = (start..end).find(|&at| self.statement.is_any(at, "update share")).map_or(end, |at| at + 1);
        let waiting = match lock.skips_locked {
            true => " SKIP LOCKED",
            false if self.statement.is_word(end - 1, "nowait") => " NOWAIT",
            false => "",
        };
        format!("{} OF {name}{waiting}", self.slice(Span::new(start, strength)))
    }

    /// The planner places the conjuncts of a resolved query by itself, and needs only what an `OR` implies.
    fn filters(&mut self, note: &TableNote, is_opaque: bool) -> Vec<Expr> {
        let own = note.filters.iter().filter(|_| is_opaque).map(|&span| vec![vec![span]]);
        let mut filters = Vec::from_iter(self.changes_rows.then(|| self.key_filter(note)).flatten());
        for alternatives in own.chain(note.implied_filters.iter().cloned()) {
            let mut filter = Expr::default();
            for (at, parts) in alternatives.iter().enumerate() {
                for (within, &span) in parts.iter().enumerate() {
                    let holes = self.notes.uses_in(span).iter().filter_map(|used| self.column_hole(used)).collect();
                    let joint = if within > 0 {
                        ") AND ("
                    } else if at > 0 {
                        ") OR ("
                    } else {
                        "("
                    };
                    filter.pieces.push(Piece::Text(joint.into()));
                    filter.pieces.extend(self.template(span, holes).pieces);
                }
            }
            filter.pieces.push(Piece::Text(")".into()));
            filters.push(filter);
        }
        filters
    }

    fn system_column(&self, note: &TableNote) -> Option<String> {
        let unlisted = self.notes.unlisted_uses().filter(|used| used.level == note.level);
        let mut names = unlisted.filter_map(|used| self.statement.name(used.span.end.wrapping_sub(1)));
        names.find(|name| SYSTEM_COLUMNS.contains(&&**name)).map(Into::into)
    }
}

impl super::Shared {
    /// Whether the column is one of these, or is defined by them.
    pub fn is_computable(&self, var: Var, from: &Vars) -> bool {
        from.contains(&var)
            || self
                .definitions
                .get(&var)
                .is_some_and(|definition| definition.columns.iter().all(|&part| self.is_computable(part, from)))
    }
}
