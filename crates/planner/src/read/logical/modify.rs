//! Builds a data change. It stays as written, and only what it reads besides its target can be replaced.

use std::rc::Rc;

use super::build::Builder;
use super::expr::Holes;
use super::{Modify, Piece, Sublink};
use crate::bind::{SplitKey, Spread};
use shardwire_base::error::Result;
use shardwire_sql::parse::{self as ast, Action, MergeAction, Span};

impl Builder<'_, '_> {
    pub(super) fn modify(&mut self, change: &ast::Change, span: Span) -> Result<Modify> {
        if let Some(own) = self.opaque.last_mut() {
            *own = true;
        }
        let mut holes = Holes::new();
        let mut exprs: Vec<&ast::Expr> = change.returning.iter().map(|item| &item.expr).collect();
        let (from, filter): (&[ast::From], _) = match &change.action {
            Action::Insert { source, upsert, .. } => {
                exprs.extend(upsert.iter().flat_map(|upsert| values(&upsert.set).chain(&upsert.filter)));
                match source {
                    // Only the insert's own `VALUES` may hold `DEFAULT`.
                    Some(ast::Query { body: ast::Body::Values(rows), with: None, order, limit, .. })
                        if order.is_empty() && !limit.is_set() =>
                    {
                        // It stays as written, but is still a query of its own when levels are counted.
                        self.opaque.push(true);
                        rows.iter().flatten().try_for_each(|expr| self.holes(expr, false, &mut holes))?;
                        self.opaque.pop();
                    }
                    Some(source) => {
                        let query = self.query(source, false)?;
                        let rows = Sublink {
                            query,
                            kind: ast::Sublink::Array,
                            spread: Spread::Apart,
                            is_conditional: false,
                            is_semi_join: false,
                        };
                        holes.push((source.span, Piece::Sublink(Rc::new(rows))));
                    }
                    None => {}
                }
                (&[], None)
            }
            Action::Update { set, from, filter, .. } => {
                exprs.extend(values(set));
                (from, filter.as_ref())
            }
            Action::Delete { using, filter, .. } => (using, filter.as_ref()),
            Action::Merge { source, on, arms } => {
                exprs.extend(arms.iter().flat_map(|arm| &arm.condition).chain([on]));
                for arm in arms {
                    match &arm.action {
                        MergeAction::Insert { values, .. } => exprs.extend(values),
                        MergeAction::Update(set) => exprs.extend(values(set)),
                        MergeAction::Delete | MergeAction::Nothing => {}
                    }
                }
                (std::slice::from_ref(source), None)
            }
        };
        self.note_semi_joins(filter);
        from.iter().try_for_each(|from| self.opaque_from(from, &[], &mut holes))?;
        exprs.into_iter().chain(filter).try_for_each(|expr| self.holes(expr, false, &mut holes))?;

        let target = change.target.name_span;
        let mut keys = self.notes.tables.get(&target.start).map_or(&[][..], |table| table.spread.keys()).to_vec();
        let searched_key =
            keys.first().copied().filter(|_| matches!(change.action, Action::Update { .. } | Action::Delete { .. }));
        self.keep_colocated(from, filter, &mut keys, &mut holes);
        Ok(Modify { text: self.template(span, holes), keys, footprint: self.footprint(target), searched_key })
    }

    /// Marks the tables whose key the conditions make equal to the target's, and adds their keys to `keys`.
    fn keep_colocated(
        &self,
        from: &[ast::From],
        filter: Option<&ast::Expr>,
        keys: &mut Vec<SplitKey>,
        holes: &mut Holes,
    ) {
        let Some(filter) = filter else { return };
        let (mut pending, mut conditions, mut leaves) = (from.iter().collect::<Vec<_>>(), vec![filter], Vec::new());
        while let Some(from) = pending.pop() {
            match from {
                ast::From::Join(join) if join.kind == ast::JoinKind::Inner => {
                    pending.extend([&join.left, &join.right]);
                    conditions.extend(if let ast::Condition::On(on) = &join.condition { Some(on) } else { None });
                }
                ast::From::Join(_) => {}
                leaf => leaves.push(leaf.position()),
            }
        }
        let conjuncts = conditions.into_iter().flat_map(ast::Expr::conjuncts);
        let equalities: Vec<_> =
            conjuncts.filter_map(|conjunct| self.notes.equalities.get(&conjunct.span)).flatten().collect();
        loop {
            let is_tied = |key: &SplitKey| {
                keys.iter().any(|known| {
                    known.colo == key.colo
                        && (equalities.contains(&&(known.var, key.var)) || equalities.contains(&&(key.var, known.var)))
                })
            };
            let tied = holes.iter_mut().find_map(|(span, piece)| match piece {
                Piece::Leaf { leaf, is_colocated: is_colocated @ false }
                    if leaves.iter().any(|at| span.range().contains(at)) =>
                {
                    leaf.spread.keys().iter().any(is_tied).then(|| (leaf.spread.keys().to_vec(), is_colocated))
                }
                _ => None,
            });
            let Some((more, is_colocated)) = tied else { return };
            *is_colocated = true;
            keys.extend(more);
        }
    }
}

fn values(set: &[ast::Assignment]) -> impl Iterator<Item = &ast::Expr> {
    set.iter().map(|assignment| &assignment.value)
}
