//! A route is the rule that picks a statement's shard from its values. Statements of one shape share it.

use std::sync::Arc;

use super::footprint::Footprint;
use super::look_up::LookUp;
use super::rewrite::SessionNeeds;
use super::value::Form;
use super::{Arguments, Destination, Outline, SettingRoute};
use shardwire_base::access::Access;
use shardwire_base::placement::{ColoId, Key, KeyType, ShardId, ShardMap};
use shardwire_base::wire::Format;
use shardwire_catalog::Effects;
use shardwire_sql::lexer::Kind;

#[derive(Clone, Debug)]
pub struct Route {
    pub access: Access,
    pub effects: Effects,
    pub needs: SessionNeeds,
    /// It uses no table, and only calls `set_config` with constant arguments.
    pub only_settings: bool,
    /// It names something that the catalog lacks.
    pub unknown_names: bool,
    /// It is a query or a data change.
    pub describable: bool,
    /// It holds only for this exact text, and not for every statement of the same shape.
    pub reads_literals: bool,
    /// It rests on the definition of a view, which a migration may replace while the statement waits for it.
    pub uses_view: bool,
    /// It changes the settings that new connections start with.
    pub alters_defaults: bool,
    /// It calls routines that the router steps through, unless its values confine it to one shard.
    pub calls_routines: bool,
    /// All that it reads is one table, with `SKIP LOCKED`.
    pub only_claims_rows: bool,
    pub colos: usize,
    /// To be tried where the statement's own values give [`Destination::Distributed`].
    pub by_settings: Option<Box<SettingRoute>>,
    /// To be tried after that.
    pub look_up: Option<Arc<LookUp>>,
    pub(crate) choice: Choice,
    pub(crate) assumed_types: Vec<AssumedType>,
    pub(crate) set_config_calls: Vec<[Option<usize>; 2]>,
}

/// A parameter without a declared type that holds a key and is also used elsewhere. Postgres may take its type from
/// the other use: in `VALUES ($1::int, $1::text)`, the text `007` becomes the key `7`.
#[derive(Clone, Debug)]
pub(crate) struct AssumedType {
    pub parameter: usize,
    pub form: Form,
    pub key_type: KeyType,
}

#[derive(Clone, Debug)]
pub(crate) enum Choice {
    Fixed(Destination),
    ByKeys(Footprint),
    /// The router adds its own plan to a shard's.
    Explained(Footprint),
}

impl Route {
    pub fn fixed(destination: Destination, access: Access) -> Self {
        Self {
            access,
            effects: Effects::default(),
            needs: SessionNeeds::default(),
            only_settings: false,
            unknown_names: false,
            describable: false,
            reads_literals: false,
            uses_view: false,
            alters_defaults: false,
            calls_routines: false,
            only_claims_rows: false,
            colos: 0,
            by_settings: None,
            look_up: None,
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
            (self.choice, self.by_settings, self.look_up) = (Choice::Fixed(Destination::Distributed), None, None);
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
        let reasons = self.footprint().map(|footprint| footprint.reasons(arguments, map)).unwrap_or_default();
        Outline::relay(self.destination(arguments, map)).details("Because", reasons)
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
        let keys =
            self.footprint().map_or(0, Footprint::weight) + self.by_settings.as_ref().map_or(0, |by| by.weight());
        let settings: usize = self.effects.settings.iter().map(|name| size_of::<String>() + name.len()).sum();
        size_of::<Self>()
            + keys
            + self.look_up.as_ref().map_or(0, |look_up| look_up.weight())
            + settings
            + size_of_val(&self.effects.sequences[..])
            + size_of_val(&self.set_config_calls[..])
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
