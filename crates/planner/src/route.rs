//! The first level of planning: from a statement's shape to the rule that picks its shard from its values.

use foldhash::HashMap;

use super::bind::{self, Analysis, Literals};
use super::explain::Options;
use super::footprint::Footprint;
use super::value::{Form, Source, declared_type};
use super::{Arguments, Context, Destination, Outline, copy, ddl, session_effects, unreadable};
use shardwire_base::access::Access;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::{ColoId, Key, KeyType, ShardId, ShardMap};
use shardwire_base::wire::Format;
use shardwire_catalog::Effects;
use shardwire_sql::lexer::{Kind, Statement};
use shardwire_sql::parse::{self, Body, ExprKind, Query, Span};

#[derive(Clone, Debug)]
pub struct Route {
    pub access: Access,
    pub effects: Effects,
    /// It uses no table, and only calls `set_config` with constant arguments.
    pub only_settings: bool,
    /// It names something that the catalog lacks.
    pub unknown_names: bool,
    /// It is a query or a data change.
    pub describable: bool,
    /// It holds only for this exact text, and not for every statement of the same shape.
    pub reads_literals: bool,
    /// It changes the settings that new connections start with.
    pub alters_defaults: bool,
    pub colos: usize,
    choice: Choice,
    assumed_types: Vec<AssumedType>,
    set_config_calls: Vec<[Option<usize>; 2]>,
}

/// A parameter without a declared type that holds a key and is also used elsewhere. Postgres may take its type from
/// the other use: in `VALUES ($1::int, $1::text)`, the text `007` becomes the key `7`.
#[derive(Clone, Debug)]
struct AssumedType {
    parameter: usize,
    form: Form,
    key_type: KeyType,
}

#[derive(Clone, Debug)]
enum Choice {
    Fixed(Destination),
    ByKeys(Footprint),
    /// The router adds its own plan to a shard's.
    Explained(Footprint),
}

pub fn route(statement: &Statement, context: &Context) -> Result<Route> {
    let mut route = route_by_kind(statement, context)?;
    let left = session_effects::of(statement, &route, context);
    route.effects.merge(&left);
    Ok(route)
}

fn route_by_kind(statement: &Statement, context: &Context) -> Result<Route> {
    if statement.is_word(0, "copy") {
        return copy::route(statement, context);
    }
    if ddl::claims(statement, context) {
        return ddl::route(statement, context);
    }
    let Some(options) = Options::read(statement) else { return route_query(statement, 0, context) };
    if options.analyzes && ddl::claims(&options.explained(statement), context) && context.map.shard_count() > 1 {
        return Err(Error::refused(
            "EXPLAIN ANALYZE of a schema change would run it on one shard only",
            "Explain its query by itself.",
        ));
    }
    let explained = route_query(&options.explained(statement), options.length, context)?;
    let mut route = if options.analyzes { explained } else { Route { access: Access::Read, ..explained } };
    route.only_settings = false;
    // An option may be a literal.
    route.reads_literals = true;
    // Other formats are read by programs, which expect one shard's plan and nothing more.
    route.choice = match route.choice {
        Choice::ByKeys(footprint) if options.is_text && route.colos > 0 => Choice::Explained(footprint),
        other => other,
    };
    Ok(route)
}

/// `offset` is how many of the client's tokens come before the statement.
fn route_query(statement: &Statement, offset: usize, context: &Context) -> Result<Route> {
    let query = match parse::parse(statement) {
        Ok(query) => query,
        Err(problem) => return unreadable::route(statement, problem, context),
    };
    let analysis = bind::analyze(statement, &query, context, Literals::ByPosition(offset))?;
    let footprint = analysis.footprint(Span::new(0, statement.tokens.len()));
    let Analysis { findings, access, mut effects, refusal, set_config_calls, .. } = analysis;
    effects.unknown_settings |= !set_config_calls.is_empty();
    let colos = footprint.colos();
    let needs_plan = refusal.is_some() || findings.writes_reference || (findings.recalls_sequence && colos == 0);
    let assumed_types = assumed_types(statement, &footprint, context);
    let choice = if needs_plan && context.map.shard_count() > 1 {
        Choice::Fixed(Destination::Distributed)
    } else {
        Choice::ByKeys(footprint)
    };
    Ok(Route {
        access,
        effects,
        only_settings: only_sets(&query),
        unknown_names: findings.unknown_names,
        describable: true,
        reads_literals: findings.reads_literals,
        alters_defaults: false,
        colos,
        choice,
        assumed_types,
        set_config_calls: set_config_calls.iter().map(|call| call.map(|at| Some(at? + offset))).collect(),
    })
}

fn assumed_types(statement: &Statement, footprint: &Footprint, context: &Context) -> Vec<AssumedType> {
    let mut uses = HashMap::<usize, usize>::default();
    for number in (0..statement.tokens.len()).filter_map(|at| statement.parameter(at)) {
        *uses.entry(number).or_default() += 1;
    }
    let mut assumed = Vec::new();
    for scan in footprint.scans.iter().filter(|_| context.map.shard_count() > 1) {
        scan.keys.each_value(&mut |value| {
            if let Source::Parameter(parameter) = value.source
                && !matches!(value.form, Form::Guard(_))
                && declared_type(context.parameter_types, parameter).is_none()
                && uses.get(&(parameter + 1)).is_some_and(|&count| count > 1)
            {
                assumed.push(AssumedType { parameter, form: value.form, key_type: scan.key_type });
            }
        });
    }
    assumed
}

fn only_sets(query: &Query) -> bool {
    let Body::Select(select) = &query.body else { return false };
    let is_constant = |arg| bind::constant_token(arg).is_some();
    let is_bare = query.with.is_none() && query.span.end == select.items_end && !select.items.is_empty();
    is_bare
        && select.items.iter().all(|item| {
            matches!(&item.expr.kind, ExprKind::Call(call) if call.name.is_built_in("set_config"))
                && item.expr.args.iter().all(is_constant)
        })
}

impl Route {
    pub fn fixed(destination: Destination, access: Access) -> Self {
        Self {
            access,
            effects: Effects::default(),
            only_settings: false,
            unknown_names: false,
            describable: false,
            reads_literals: false,
            alters_defaults: false,
            colos: 0,
            choice: Choice::Fixed(destination),
            assumed_types: Vec::new(),
            set_config_calls: Vec::new(),
        }
    }

    pub fn home(access: Access) -> Self {
        Self::fixed(Destination::Shard(ShardId::HOME), access)
    }

    /// Whether it must not be used before [`Self::confirm_types`] has been called.
    pub fn assumes_types(&self) -> bool {
        !self.assumed_types.is_empty()
    }

    /// Takes the parameter types that Postgres infers. If one is not its key's, the values as sent pick no shard.
    pub fn confirm_types(&mut self, inferred: &[u32]) {
        let holds = |assumed: AssumedType| {
            inferred.get(assumed.parameter).and_then(|&oid| assumed.form.key_type(oid)) == Some(assumed.key_type)
        };
        if !std::mem::take(&mut self.assumed_types).into_iter().all(holds) {
            self.choice = Choice::Fixed(Destination::Distributed);
        }
    }

    pub fn destination(&self, arguments: &Arguments, map: &ShardMap) -> Destination {
        match &self.choice {
            Choice::Fixed(destination) => *destination,
            Choice::ByKeys(footprint) => footprint.destination(arguments, map),
            Choice::Explained(_) => Destination::Distributed,
        }
    }

    /// Set if one shard could run the statement as it stands, for its own rows.
    pub fn footprint(&self) -> Option<&Footprint> {
        match &self.choice {
            Choice::Fixed(_) => None,
            Choice::ByKeys(footprint) | Choice::Explained(footprint) => Some(footprint),
        }
    }

    pub fn each_key(&self, arguments: &Arguments, visit: &mut dyn FnMut(ColoId, &Key)) {
        if let Choice::ByKeys(footprint) = &self.choice {
            footprint.scans.iter().for_each(|scan| scan.each_key(arguments, visit));
        }
    }

    /// Where a statement that is relayed goes, and why.
    pub fn outline(&self, arguments: &Arguments, map: &ShardMap) -> Outline {
        let place = match self.destination(arguments, map) {
            Destination::Shard(shard) => format!("shard {}", shard.0),
            _ => "any shard".into(),
        };
        let reasons = self.footprint().map(|footprint| footprint.reasons(arguments, map)).unwrap_or_default();
        Outline::new(format!("Relay on {place}")).details("Because", reasons)
    }

    /// The name and `is_local` of each call of `set_config`, where they are constants.
    pub fn set_config_calls(&self, arguments: &Arguments) -> Vec<(Option<String>, Option<bool>)> {
        let read = |[name, is_local]: &[Option<usize>; 2]| {
            let name = name.and_then(|at| String::from_utf8(constant(arguments, at)?.0).ok());
            (name, is_local.and_then(|at| boolean(constant(arguments, at)?)))
        };
        self.set_config_calls.iter().map(read).collect()
    }

    pub fn weight(&self) -> usize {
        let keys = self.footprint().map_or(0, Footprint::weight);
        let settings: usize = self.effects.settings.iter().map(|name| size_of::<String>() + name.len()).sum();
        size_of::<Self>() + keys + settings + size_of_val(&self.set_config_calls[..])
    }
}

fn constant(arguments: &Arguments, at: usize) -> Option<(Vec<u8>, Format)> {
    let statement = arguments.statement;
    match statement.kind(at)? {
        Kind::String => Some((statement.string(at)?.into_owned(), Format::Text)),
        Kind::Parameter => {
            let parameter = arguments.parameters.get(statement.parameter(at)?.checked_sub(1)?)?;
            Some((parameter.value.as_ref()?.to_vec(), parameter.format))
        }
        _ => Some((statement.spelling(at).into(), Format::Text)),
    }
}

fn boolean((bytes, format): (Vec<u8>, Format)) -> Option<bool> {
    match (format, &bytes.trim_ascii().to_ascii_lowercase()[..]) {
        (Format::Binary, [byte]) => Some(*byte != 0),
        (_, b"on" | [b't' | b'y' | b'1', ..]) => Some(true),
        (_, b"off" | [b'f' | b'n' | b'0', ..]) => Some(false),
        _ => None,
    }
}
