//! Functions and operators, with an upper bound on what a call may do.

use std::ops::RangeInclusive;

use super::{Behavior, Effects, FIRST_USER_OID, Oid, Reach};

#[derive(Debug, Clone)]
pub struct Function {
    pub oid: Oid,
    pub schema: String,
    pub name: String,
    pub kind: FunctionKind,
    pub argument_types: Vec<Oid>,
    /// How many arguments a call may have, given defaults and `VARIADIC`.
    pub argument_counts: RangeInclusive<usize>,
    pub returns_set: bool,
    /// As declared in `CREATE FUNCTION`, whatever the body does.
    pub volatility: Volatility,
    pub reach: Reach,
    pub effects: Effects,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FunctionKind {
    Plain,
    Aggregate,
    Window,
    Procedure,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Volatility {
    #[default]
    Immutable,
    Stable,
    Volatile,
}

/// A user-defined operator.
#[derive(Debug, Clone)]
pub struct Operator {
    pub oid: Oid,
    pub schema: String,
    pub name: String,
    /// The types of the operands; a prefix operator has 0 on the left.
    pub operands: [Oid; 2],
    pub(super) function: Oid,
    pub behavior: Behavior,
}

impl Function {
    pub fn is_built_in(&self) -> bool {
        self.oid < FIRST_USER_OID
    }

    pub fn behavior(&self) -> Behavior {
        Behavior { reach: self.reach, effects: self.effects.clone(), volatility: self.volatility }
    }
}
