//! Parses schema changes, `COPY` and other utility statements into what the planner needs to know of them.
//!
//! Squawk's parser gives the syntax tree. Names and strings always come from the router's own tokens, so they follow
//! the lexer's rules.

mod copy;
mod input;
mod partial;
mod query;
mod schema;
mod syntax;
mod table;
#[cfg(test)]
mod tests;

pub use self::copy::{Copy, CopyArgument, CopyDirection, CopySubject};
pub use self::query::{CreateAs, LoneCall, Select, SelectInto};
pub use self::schema::{Kind, Level, ServerCommand};
use self::syntax::Tree;
pub use self::table::{AddForeignKey, CastType, CreateIndex, TableAction};
use crate::lexer::Statement;
use crate::parse::{Name, Unreadable};

#[derive(Debug)]
pub struct Utility {
    pub kind: Kind,
    pub level: Level,
    pub created: Option<Created>,
    /// The existing relations that it acts on, or that the view which it creates reads.
    pub relations: Vec<Name>,
    /// The functions, types and other members of a schema that it acts on.
    pub objects: Vec<Name>,
    /// If it was read only in part, every word in it. Any of them may name one more object that it acts on.
    pub unproved_names: Vec<String>,
}

/// A new member of a schema.
#[derive(Debug)]
pub struct Created {
    pub name: Name,
    /// The statement says `TEMPORARY`.
    pub is_temporary: bool,
}

pub fn parse(statement: &Statement) -> Result<Utility, Unreadable> {
    let tree = Tree::parse(statement)?;
    let read = |root| match tree.error {
        None => schema::read(root),
        Some(error) => partial::salvage(schema::read(root)?, root, error),
    };
    tree.root().and_then(read).ok_or(Unreadable::Syntax(tree.error.unwrap_or(0)))
}
