//! Lets the values of a small input narrow a table that is joined to it. The bounds that prune shards also say which
//! rows can be left out, so this is exact for outer joins and subqueries too.

use foldhash::HashMap;

use super::finish::{Draft, Filter, Input};
use super::text::Text;
use crate::placement::{ColoId, KeyType};
use crate::plan::bind::Var;

pub struct Filterable {
    pub has_where: bool,
    /// Each fetched column with its SQL, and its colo if it is a key.
    pub columns: Vec<(Var, String, Option<ColoId>)>,
}

/// Returns the inputs, and the order to fetch them in. The statement has `own_parameters` of its own.
pub fn add_filters(mut drafts: Vec<Draft>, text: &Text, own_parameters: usize) -> (Vec<Input>, Vec<usize>) {
    let graph = &text.analysis.graph;
    let bounding: Vec<Vec<Vec<Var>>> = drafts
        .iter()
        .map(|draft| {
            draft.table.iter().flat_map(|table| &table.columns).map(|column| graph.bounding(column.0)).collect()
        })
        .collect();
    let mut waiting: Vec<usize> = (0..drafts.len()).collect();
    waiting.sort_by_key(|&at| drafts[at].size);
    let (mut order, mut provided) = (Vec::new(), HashMap::<Var, (usize, usize)>::default());
    while !waiting.is_empty() {
        // A table that can be narrowed by now may well narrow the next.
        let is_narrowed = |&at: &usize| bounding[at].iter().flatten().any(|var| provided.contains_key(var));
        let at = waiting.remove(waiting.iter().take(MOST_CONSIDERED).position(is_narrowed).unwrap_or(0));
        let Draft { input, table, provides, .. } = &mut drafts[at];
        for ((var, sql, colo), bounds) in table.iter().flat_map(|table| &table.columns).zip(&bounding[at]) {
            let Some(&(source, column)) = bounds.iter().find_map(|var| provided.get(var)) else { continue };
            let has_where = table.as_ref().is_some_and(|table| table.has_where) || !input.filters.is_empty();
            let values = format!("${}", own_parameters + input.filters.len() + 1);
            input.sql +=
                &format!(" {} ({values} IS NULL OR {sql} = ANY({values}))", if has_where { "AND" } else { "WHERE" });
            input.filters.push(Filter { input: source, column, key: colo.zip(graph.key_type(*var)) });
        }
        let columns = provides.iter().zip(input.transport.element_types()).enumerate();
        for (column, (var, element)) in columns {
            if let Some(var) =
                var.filter(|&var| graph.key_type(var).is_some() && graph.key_type(var) == KeyType::from_oid(element))
            {
                provided.insert(var, (at, column));
            }
        }
        order.push(at);
    }
    (drafts.into_iter().map(|draft| draft.input).collect(), order)
}

/// Keeps the choice of the next input linear.
const MOST_CONSIDERED: usize = 16;
