//! A second rule for a statement whose own values pick no shard: its keys may be among the client's settings.

use crate::footprint::{Confinement, Footprint, Keys};
use crate::value::{Form, Found, Source, Value};
use crate::{Arguments, Destination};
use shardwire_base::placement::{Key, KeyType, ShardId, ShardMap};
use shardwire_catalog::Effects;

#[derive(Clone, Debug)]
pub struct SettingRoute {
    pub(crate) footprint: Footprint,
    /// A query with a column for each [`Source::Check`].
    checks: Option<String>,
}

/// A [`SettingRoute`] with the values of one execution.
pub struct SettingKeys<'a> {
    footprint: Footprint,
    /// Where the statement runs if row security applies as far as it can.
    pub likely: ShardId,
    /// A query whose row says which policies apply to the client's role, if that matters.
    pub checks: Option<&'a str>,
}

impl SettingRoute {
    /// `None` if no key is a setting.
    pub(crate) fn new(footprint: Footprint, checks: &[String]) -> Option<Box<Self>> {
        let mut has_setting = false;
        for scan in &footprint.scans {
            scan.keys.each_value(&mut |value| has_setting |= matches!(value.source, Source::Setting(_)));
        }
        let checks = (!checks.is_empty()).then(|| format!("SELECT {}", checks.join(", ")));
        has_setting.then(|| Box::new(Self { footprint, checks }))
    }

    /// `None` if the settings cannot confine the statement. `given` has the values that the client gave, and `effects`
    /// are the statement's.
    pub fn keys<'a>(
        &self,
        given: impl Fn(&str) -> Option<&'a str>,
        effects: &Effects,
        arguments: &Arguments,
        map: &ShardMap,
    ) -> Option<SettingKeys<'_>> {
        let may_change = |name: &str| effects.settings.iter().any(|changed| changed.eq_ignore_ascii_case(name));
        if effects.unknown_settings || may_change("role") || may_change("session_authorization") {
            return None;
        }
        let mut likely = None;
        let footprint = replace(&self.footprint, |scan, Value { source, form }| {
            let Source::Setting(setting) = source else { return None };
            let value = || {
                let name = text(&setting.name, arguments)?.to_ascii_lowercase();
                // Postgres keeps a custom setting as it was given, and may respell one of its own.
                let value = given(&name).filter(|_| name.contains('.') && !may_change(&name))?;
                match &setting.null_if {
                    Some(null_if) if text(null_if, arguments)? == value => Some(None),
                    _ => Some(Some(value)),
                }
            };
            let Some(value) = value() else { return Some(Keys::All) };
            let key = value.and_then(|value| scan.key_type.read_text(value.as_bytes()));
            likely = likely.or(key.map(|key| map.shard_of(scan.colo, &key)));
            let source = value.map_or(Source::Null, |value| Source::Constant(value.as_bytes().into()));
            Some(Keys::Value(Value { source, form: *form }))
        });
        let needs_policies = footprint.destination(arguments, map) == Destination::Distributed;
        let checks = self.checks.as_deref().filter(|_| needs_policies);
        let keys = SettingKeys { footprint, likely: likely?, checks };
        (!needs_policies || keys.destination(|_| false, arguments, map) != Destination::Distributed).then_some(keys)
    }

    pub(crate) fn weight(&self) -> usize {
        size_of::<Self>() + self.footprint.weight() + self.checks.as_ref().map_or(0, String::len)
    }
}

impl SettingKeys<'_> {
    /// `may_hold` tells whether a column of the checks was anything but false.
    pub fn destination(&self, may_hold: impl Fn(usize) -> bool, arguments: &Arguments, map: &ShardMap) -> Destination {
        let checked = replace(&self.footprint, |_, value| match value.source {
            Source::Check(column) if !may_hold(column) => Some(Keys::AnyOf([].into())),
            _ => None,
        });
        checked.destination(arguments, map)
    }
}

fn text(source: &Source, arguments: &Arguments) -> Option<String> {
    let mut text = None;
    Value { source: source.clone(), form: Form::Plain }.each(KeyType::Text, arguments, |found| {
        if let Found::Key(Key::Text(bytes)) = found {
            text = String::from_utf8(bytes.into_owned()).ok();
        }
    });
    text
}

/// A copy in which `with` has replaced the values that it knows.
fn replace(footprint: &Footprint, mut with: impl FnMut(&Confinement, &Value) -> Option<Keys>) -> Footprint {
    fn replaced(keys: &Keys, with: &mut dyn FnMut(&Value) -> Option<Keys>) -> Keys {
        match keys {
            Keys::All => Keys::All,
            Keys::Value(value) => with(value).unwrap_or_else(|| keys.clone()),
            Keys::AnyOf(parts) => Keys::AnyOf(parts.iter().map(|part| replaced(part, with)).collect()),
            Keys::AllOf(parts) => Keys::AllOf(parts.iter().map(|part| replaced(part, with)).collect()),
        }
    }
    let mut copy = footprint.clone();
    for scan in &mut copy.scans {
        scan.keys = replaced(&scan.keys, &mut |value| with(scan, value));
    }
    copy
}
