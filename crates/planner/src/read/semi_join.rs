//! Lets the values of a small input narrow another that is joined to it. The bounds that prune shards also say which
//! rows can be left out, so this is exact for outer joins and subqueries too.
//!
//! Which side is small is not known yet, so each gets a filter for every input that could narrow it. The filters of
//! inputs that are fetched later, or turn out large, are given NULL and keep every row.

use foldhash::HashMap;

use super::finish::{Draft, Filter, Input, Size};
use super::text::Text;
use crate::bind::Var;
use shardwire_base::placement::{ColoId, KeyType};

/// An input with more different values than this narrows no other.
pub const MOST_FILTER_VALUES: usize = 10_000;
const MOST_FILTERS_PER_COLUMN: usize = 3;

/// How an input's query takes more conditions.
pub struct Filterable {
    /// What must precede and follow the query for a condition to be appended.
    pub around: (&'static str, String),
    /// Each fetched column with its SQL, and its colo if it is a key.
    pub columns: Vec<(Var, String, Option<ColoId>)>,
}

/// The statement has `own_parameters` before the filters'.
pub fn add_filters(mut drafts: Vec<Draft>, text: &Text, own_parameters: usize) -> Vec<Input> {
    let graph = &text.analysis.graph;
    let mut providers = HashMap::<Var, (usize, usize)>::default();
    for (at, draft) in drafts.iter().enumerate() {
        let columns = draft.provides.iter().zip(draft.input.transport.element_types()).enumerate();
        let is_comparable =
            |var: Var, element| graph.key_type(var).is_some_and(|own| KeyType::from_oid(element) == Some(own));
        providers.extend(columns.filter_map(|(column, (var, element))| {
            var.filter(|&var| is_comparable(var, element)).map(|var| (var, (at, column)))
        }));
    }
    let sizes: Vec<Size> = drafts.iter().map(|draft| draft.input.size).collect();
    for (at, Draft { input, filterable, .. }) in drafts.iter_mut().enumerate() {
        let Some(Filterable { around: (before, after), columns }) = filterable else { continue };
        let mut conditions = Vec::new();
        for (var, sql, colo) in columns.iter() {
            let sources = graph.bounding(*var).into_iter().filter_map(|by| providers.get(&by));
            // The rows of a few keys are fetched at once, unless the other side is known to be as few.
            let is_few = |size| matches!(size, Size::Keyed | Size::Limited);
            let is_useful =
                |source: &&(usize, usize)| source.0 != at && (is_few(sizes[source.0]) || !is_few(sizes[at]));
            let sources: Vec<_> = sources.filter(is_useful).take(MOST_FILTERS_PER_COLUMN).collect();
            for &(source, column) in sources {
                input.filters.push(Filter { input: source, column, key: colo.zip(graph.key_type(*var)) });
                let values = own_parameters + input.filters.len();
                conditions.push(format!("(${values} IS NULL OR {sql} = ANY(${values}))"));
            }
        }
        if !conditions.is_empty() {
            input.sql = format!("{before}{}{after} {}", input.sql, conditions.join(" AND "));
        }
    }
    drafts.into_iter().map(|draft| draft.input).collect()
}
