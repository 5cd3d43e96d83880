//! Reviews objects for faults, and marks the relations whose statements must be refused because of them.

use std::sync::Arc;

use foldhash::HashSet;

use super::trigger_sites::{self, Displaced, TriggerSites};
use super::{constraints, distribution, triggers};
use crate::adapt::{self, PolicyPlan};
use crate::changes::in_order;
use crate::code::{Node, Proofs};
use crate::{Catalog, Effects, Oid, WriteCommand};
use shardwire_base::error::Error;
use shardwire_base::placement::Rules;

/// What one object adds to the facts about the whole schema. Most objects add nothing.
#[derive(Debug, Default, PartialEq)]
pub struct Findings {
    /// Why the relation cannot be used at all.
    unusable: Vec<Error>,
    /// The faults of code that belongs to no relation.
    code: Vec<(Oid, Error)>,
    writes: Vec<WriteFault>,
    triggers: Vec<Displaced>,
    pub policies: Option<PolicyPlan>,
    conversion_effects: Effects,
    event_trigger_effects: Effects,
}

/// Why some writes to a relation would go wrong.
#[derive(Debug, PartialEq)]
pub struct WriteFault {
    pub relation: Oid,
    pub commands: Vec<WriteCommand>,
    pub error: Error,
}

#[derive(Debug, Default)]
pub struct Faults {
    pub all: Vec<(Oid, Error)>,
    pub trigger_sites: TriggerSites,
    /// The relations that have been given one of them.
    marked: HashSet<Oid>,
}

pub fn review(catalog: &mut Catalog, objects: &[Oid], rules: &Rules) {
    let mut proofs = Proofs::new(catalog);
    let found: Vec<_> = objects.iter().map(|&oid| (oid, find(catalog, oid, rules, &mut proofs))).collect();
    for (oid, findings) in found {
        catalog.findings.set(oid, (findings != Findings::default()).then(|| Arc::new(findings)));
    }
    sum_up(catalog);
}

fn find<'a>(catalog: &'a Catalog, oid: Oid, rules: &Rules, proofs: &mut Proofs<'a>) -> Findings {
    let rows = catalog.rows_of(oid);
    let misplaced = catalog.user.relations.by_oid(oid).and_then(|table| distribution::of(catalog, table, rules).err());
    let effects = |applies: bool| match applies {
        true => catalog.graph.total(Node::Implicit(oid)).behavior.effects,
        false => Effects::default(),
    };
    Findings {
        unusable: misplaced.into_iter().collect(),
        code: [triggers::conversion_faults(catalog, rows), triggers::event_faults(catalog, rows)].concat(),
        writes: constraints::faults(catalog, oid).into_iter().chain(triggers::faults(catalog, rows, proofs)).collect(),
        triggers: trigger_sites::displaced(catalog, rows, proofs),
        policies: adapt::plan_policies(catalog, oid, proofs),
        conversion_effects: effects(!rows.conversions.is_empty()),
        event_trigger_effects: effects(!rows.event_triggers.is_empty()),
    }
}

/// Findings are rare, so what follows from them is worked out from the start.
fn sum_up(catalog: &mut Catalog) {
    for &oid in &std::mem::take(&mut catalog.faults).marked {
        if let Some(relation) = catalog.user.relations.by_oid_mut(oid) {
            relation.fault = None;
            relation.on_write.iter_mut().for_each(|on_write| on_write.fault = None);
        }
    }
    (catalog.conversion_effects, catalog.event_trigger_effects) = Default::default();
    let (mut faults, all) = (Faults::default(), catalog.findings.clone());
    for (oid, findings) in
        in_order(all.keys().copied().collect()).into_iter().filter_map(|oid| Some((oid, all.get(&oid)?)))
    {
        catalog.conversion_effects.merge(&findings.conversion_effects);
        catalog.event_trigger_effects.merge(&findings.event_trigger_effects);
        findings.unusable.iter().for_each(|error| faults.mark_unusable(catalog, oid, error));
        faults.all.extend(findings.code.iter().cloned());
        findings.writes.iter().for_each(|fault| faults.mark_writes(catalog, fault));
    }
    let displaced: Vec<_> = all.keys().filter_map(|oid| all.get(oid)).flat_map(|findings| &findings.triggers).collect();
    let (sites, writes) = trigger_sites::assign(catalog, &displaced);
    writes.iter().for_each(|fault| faults.mark_writes(catalog, fault));
    catalog.faults = Arc::new(Faults { trigger_sites: sites, ..faults });
}

impl Faults {
    /// Marks a relation and its ancestors, since a statement on a parent also reaches its children's rows.
    fn mark_unusable(&mut self, catalog: &mut Catalog, oid: Oid, error: &Error) {
        let (mut seen, mut pending) = (HashSet::default(), vec![oid]);
        while let Some(oid) = pending.pop() {
            if let Some(relation) = catalog.user.relations.by_oid_mut(oid).filter(|_| seen.insert(oid)) {
                relation.fault.get_or_insert_with(|| error.clone());
                pending.extend(&relation.parents);
            }
        }
        self.marked.extend(seen);
        self.all.push((oid, error.clone()));
    }

    fn mark_writes(&mut self, catalog: &mut Catalog, fault: &WriteFault) {
        for (oid, command) in triggers::causes(catalog, fault) {
            if let Some(relation) = catalog.user.relations.by_oid_mut(oid) {
                relation.on_write[command as usize].fault.get_or_insert_with(|| fault.error.clone());
                self.marked.insert(oid);
            }
        }
        self.all.push((fault.relation, fault.error.clone()));
    }
}
