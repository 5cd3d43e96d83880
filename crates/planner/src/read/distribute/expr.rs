//! Prints expressions, and plans the subqueries in them.

use super::exchange::Reduction;
use super::{Mode, Planner, Reader, Site};
use crate::bind::Var;
use crate::read::logical::{Expr, Piece, Sublink, Vars};
use crate::read::sql::{Sql, sql};
use shardwire_base::error::{Error, Result};
use shardwire_sql::parse;

impl Planner<'_, '_> {
    /// SQL for an expression that is evaluated for rows at `site`.
    pub(super) fn print(&mut self, expr: &Expr, site: &Site) -> Result<Sql> {
        self.print_pieces(expr, site, &mut Vec::new())
    }

    /// `leaves` has the SQL of the expression's tables, last first.
    pub(super) fn print_pieces(&mut self, expr: &Expr, site: &Site, leaves: &mut Vec<Sql>) -> Result<Sql> {
        if expr.needs_home && (site.is_split() || self.mode == Mode::Collect(Reader::EachShard)) {
            return Err(Error::refused(
                "a function that needs the home shard cannot be evaluated for rows that other shards lock or write",
                "Compute its values in a statement of their own, and pass them as parameters.",
            ));
        }
        let mut sql = Sql::default();
        for piece in &expr.pieces {
            let word = match piece {
                Piece::Text(text) => text.into(),
                Piece::Column(var, spelling) if self.is_as_written(*var) && !spelling.is_empty() => spelling.into(),
                Piece::Column(var, _) => self.column(*var, site)?,
                Piece::Sublink(sublink) => self.sublink(sublink, site)?,
                Piece::Leaf { .. } => leaves.pop().unwrap_or_default(),
                Piece::Cte(cte) => self.cte(*cte)?.sql,
            };
            sql.push_word(word);
        }
        Ok(sql)
    }

    fn is_as_written(&self, var: Var) -> bool {
        !self.names.contains_key(&var) && !self.shared.definitions.contains_key(&var)
    }

    pub(super) fn column(&mut self, var: Var, site: &Site) -> Result<Sql> {
        let shared = self.shared;
        match (self.names.get(&var), shared.definitions.get(&var)) {
            (Some(name), _) => Ok(match shared.explicit_collations.get(&var) {
                Some(collation) => sql!["(", name, " ", collation, ")"],
                None => name.into(),
            }),
            (None, Some(definition)) => Ok(sql!["(", self.print(definition, site)?, ")"]),
            (None, None) => shared
                .spellings
                .get(&var)
                .map(Sql::from)
                .ok_or_else(|| Error::internal("a column was planned out of scope")),
        }
    }

    /// Those of `available` that it takes to compute these columns.
    pub(super) fn sources(&self, wanted: &Vars, available: &Vars) -> Vars {
        let (mut found, mut pending) = (Vars::new(), Vec::from_iter(wanted.iter().copied()));
        while let Some(var) = pending.pop() {
            if available.contains(&var) {
                found.insert(var);
            } else if let Some(definition) = self.shared.definitions.get(&var) {
                pending.extend(&definition.columns);
            }
        }
        found
    }

    /// Whether the expression can be evaluated without moving the rows at `site` or looking anything up for them.
    pub(super) fn is_local(&self, expr: &Expr, site: &Site) -> bool {
        let is_at_hand = |sublink: &Sublink| !sublink.query.is_correlated || self.meets(site, &sublink.spread);
        !(expr.needs_home && site.is_split()) && expr.sublinks().all(is_at_hand)
    }

    /// Where rows are once the expression has been evaluated for them.
    pub(super) fn site_after(&self, expr: &Expr, site: Site) -> Site {
        let is_steady = !expr.is_volatile
            && !expr.needs_home
            && expr.sublinks().all(|sublink| self.meets(&Site::Any, &sublink.spread));
        if is_steady { site } else { site.computed_once() }
    }

    /// The mode for what is evaluated for each row at `site`.
    pub(super) fn mode_beside(&self, site: &Site, spread: &crate::bind::Spread) -> Mode {
        match self.mode {
            _ if self.meets(site, spread) && !self.is_late => Mode::Colocated,
            Mode::Distribute => Mode::Collect(if site.is_split() { Reader::EachShard } else { Reader::OneShard }),
            mode => mode,
        }
    }

    fn sublink(&mut self, sublink: &Sublink, site: &Site) -> Result<Sql> {
        let reduction = match sublink.kind {
            parse::Sublink::Exists => Reduction::Existence,
            parse::Sublink::Scalar => Reduction::TwoRows,
            parse::Sublink::In => Reduction::Distinct,
            parse::Sublink::Array | parse::Sublink::Quantified => Reduction::None,
        };
        let (query, mode) = (&sublink.query, self.mode_beside(site, &sublink.spread));
        let is_joined = sublink.is_semi_join && query.is_plain() && query.limit.offset.is_none();
        let plan = |planner: &mut Self| planner.in_mode(mode, |planner| planner.collected(query, reduction));
        self.rescanned_unless(is_joined, |planner| planner.on_demand(query, plan))
    }
}
