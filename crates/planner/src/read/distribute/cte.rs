//! Plans each CTE once. Every fragment that names it then gets its definition.

use std::collections::BTreeMap;

use super::aggregate::MANY_ROWS;
use super::exchange::Reduction;
use super::rows::Rows;
use super::{Mode, Planner, Site, Subplan};
use crate::bind::too_complex;
use crate::read::logical::{Cte, Vars};
use crate::read::plan::Delivery;
use crate::read::sql::{Part, Sql, sql};
use shardwire_base::error::{Error, Result};

/// Bounds the stack for the CTEs of a recursive list, which may each read one that is defined later.
const DEEPEST_CTE: usize = 64;

pub struct PlannedCte {
    /// `None` while it is being planned, and if it is defined in place.
    definition: Option<Sql>,
    /// A CTE is finished after those that it reads.
    rank: usize,
    site: Site,
    is_sorted: bool,
}

impl<'t> Planner<'_, 't> {
    fn logical_cte(&self, id: usize) -> Result<&'t Cte> {
        self.shared.ctes.get(id).and_then(Option::as_ref).ok_or_else(|| Error::internal("a CTE was not built"))
    }

    /// Plans a query's CTEs, and returns the `WITH` clause for those that must stay with it.
    pub(super) fn define_ctes(&mut self, ids: &[usize]) -> Result<Sql> {
        let (mut definitions, mut is_recursive) = (Vec::new(), false);
        for &id in ids {
            let cte = self.logical_cte(id)?;
            if cte.stays_in_place {
                is_recursive |= cte.is_recursive;
                definitions.push(definition(cte, self.collected(&cte.query, Reduction::None)?));
            } else if cte.references > 0 {
                self.cte(id)?;
            }
        }
        Ok(with_clause(definitions, is_recursive))
    }

    /// The name of a CTE, and where its rows are.
    pub(super) fn cte(&mut self, id: usize) -> Result<Subplan> {
        let cte = self.logical_cte(id)?;
        if cte.stays_in_place {
            return Ok(Subplan::new((&cte.name).into(), Site::Any));
        }
        if !self.ctes.contains_key(&id) {
            self.cte_depth += 1;
            if self.cte_depth > DEEPEST_CTE {
                return Err(too_complex());
            }
            self.ctes.insert(id, PlannedCte { definition: None, rank: 0, site: Site::Any, is_sorted: false });
            let Subplan { sql, site, is_sorted, .. } = self
                .on_demand(&cte.query, |planner| planner.in_mode(Mode::Distribute, |planner| planner.cte_body(cte)))?;
            self.finished_ctes += 1;
            self.ctes.insert(
                id,
                PlannedCte { definition: Some(definition(cte, sql)), rank: self.finished_ctes, site, is_sorted },
            );
            self.cte_depth -= 1;
        }
        let planned = &self.ctes[&id];
        let scan = planned.definition.iter().filter(|sql| sql.has_scan()).map(|_| Part::Scan);
        Ok(Subplan {
            is_sorted: planned.is_sorted,
            ..Subplan::new(sql![Sql::list(scan, ""), &cte.name, Part::Uses(id)], planned.site.clone())
        })
    }

    fn cte_body(&mut self, cte: &Cte) -> Result<Subplan> {
        let plan = self.query(&cte.query)?;
        // Its readers may end up in different fragments, each of which would compute it again.
        let is_shared = cte.references > 1 && !cte.query.is_correlated && !plan.site.is_any();
        if !is_shared || (cte.query.is_repeatable && !self.is_worth_keeping(cte, &plan)?) {
            return Ok(plan);
        }
        let site = if plan.site.is_split() { plan.site.clone() } else { Site::Any };
        let plan = self.delivered(plan, &cte.query, Reduction::None, site)?;
        if let Some(exchange) = self.exchanges.last_mut().filter(|_| plan.site.is_split()) {
            exchange.delivery = Delivery::Back;
        }
        Ok(plan)
    }

    /// Whether moving a CTE's rows likely costs less than computing them again.
    fn is_worth_keeping(&mut self, cte: &Cte, plan: &Subplan) -> Result<bool> {
        // A data change is one statement for all its shards, so it cannot read rows that are kept for each.
        if !plan.site.is_split() || self.changes_rows || cte.is_inlined {
            return Ok(false);
        }
        let mut rows = Rows::new(vec![sql!["(", &plan.sql, ") AS part"]], Vars::new(), plan.site.clone());
        Ok(self.estimate(&mut rows)? < MANY_ROWS)
    }

    /// Makes SQL stand alone, by defining the CTEs that it names.
    pub(super) fn with_ctes(&mut self, sql: &Sql) -> Result<Sql> {
        let (mut found, mut pending, mut is_recursive) = (BTreeMap::new(), vec![sql], false);
        while let Some(sql) = pending.pop() {
            for part in sql.parts() {
                let Part::Uses(id) = part else { continue };
                let Some(PlannedCte { definition: Some(definition), rank, .. }) = self.ctes.get(id) else { continue };
                if found.insert(*rank, definition).is_none() {
                    is_recursive |= self.logical_cte(*id)?.is_recursive;
                    pending.push(definition);
                }
            }
        }
        let mut whole = with_clause(found.into_values().cloned().collect(), is_recursive);
        whole.push_word(sql);
        self.probes.charge(whole.bytes())?;
        Ok(whole)
    }
}

fn definition(cte: &Cte, query: Sql) -> Sql {
    sql![&cte.name, " ", &cte.head, query, &cte.tail]
}

fn with_clause(definitions: Vec<Sql>, is_recursive: bool) -> Sql {
    let keywords = if is_recursive { "WITH RECURSIVE " } else { "WITH " };
    if definitions.is_empty() { Sql::default() } else { sql![keywords, Sql::list(definitions, ", ")] }
}
