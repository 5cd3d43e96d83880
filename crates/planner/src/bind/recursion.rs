//! Carries keys through a recursive CTE: a column that each step only copies, or joins on, keeps its first values.

use super::Binder;
use super::notes::{Field, QueryNote};
use shardwire_sql::parse::Query;

impl Binder<'_, '_> {
    /// Binds the two arms of the CTE at this place in `ctes`.
    pub fn recursive_arms(&mut self, cte: usize, first: &Query, step: &Query) -> [QueryNote; 2] {
        let first = self.query(first);
        let Some(named) = self.ctes.get_mut(cte).filter(|_| !first.fields.is_open) else {
            return [first, self.query(step)];
        };
        // The first arm decides the types, and the names that the CTE's own list does not give.
        let names: Vec<String> = named.fields.list.iter().filter_map(|field| field.name.clone()).collect();
        let mut working = first.fields.clone();
        working.rename(&names);
        for Field { var, .. } in &mut working.list {
            *var = self.found.graph.add(self.found.graph.typing(*var));
        }
        named.fields = working.clone();
        let step = self.query(step);
        for (at, (working, start)) in working.vars().zip(first.fields.vars()).enumerate() {
            if step.fields.at(at).is_some_and(|next| self.found.graph.bounding(next).contains(&working)) {
                self.found.graph.link(working, start);
            }
        }
        [first, step]
    }
}
