//! Passwords. They reach no log, error or debug output.

use std::fmt;
use std::path::{Path, PathBuf};

use serde::de::Error as _;
use serde::{Deserialize, Deserializer};
use toml::Spanned;

use super::password::PasswordCommand;
use super::{Located, Password, Problem};

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Secret(String);

impl Secret {
    pub fn new(text: impl Into<String>) -> Self {
        Self(text.into())
    }

    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<hidden>")
    }
}

impl<'de> Deserialize<'de> for Secret {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer).map(Self).map_err(|_| D::Error::custom("expected a string; put it in quotes"))
    }
}

/// The three ways to give the password called `key`.
pub(super) struct Sources<'a> {
    pub key: &'a str,
    pub inline: Option<&'a Spanned<Secret>>,
    pub env: Option<&'a Spanned<String>>,
    pub file: Option<&'a Spanned<PathBuf>>,
}

impl Sources<'_> {
    /// Like [`Self::read`], for a password that a command may print instead.
    pub fn or_command(
        &self,
        command: Option<&Spanned<Vec<Secret>>>,
        folder: &Path,
    ) -> Result<Option<Password>, Problem> {
        let key = self.key;
        match (self.read(folder)?, command) {
            (text, None) => Ok(text.map(Password::Text)),
            (Some(_), Some(words)) => Err(words.problem(format!("`{key}` is given in more than one way; keep one"))),
            (None, Some(words)) => match PasswordCommand::new(words.get_ref(), folder) {
                Some(command) => Ok(Some(Password::Command(command))),
                None => Err(words.problem(format!("`{key}_command` must list a program and its arguments"))),
            },
        }
    }

    pub fn read(&self, folder: &Path) -> Result<Option<Secret>, Problem> {
        let key = self.key;
        let twice = || format!("`{key}` is given in more than one way; keep one");
        let (secret, if_empty) = match (self.inline, self.env, self.file) {
            (None, None, None) => return Ok(None),
            (Some(inline), None, None) => (inline.get_ref().0.clone(), inline.problem(format!("`{key}` is empty"))),
            (None, Some(env), None) => {
                let unset = env.problem(format!("the variable {:?} is empty or not set; export it", env.get_ref()));
                (std::env::var(env.get_ref()).unwrap_or_default(), unset)
            }
            (None, None, Some(file)) => {
                let path = folder.join(file.get_ref());
                let text = std::fs::read_to_string(&path)
                    .map_err(|error| file.problem(format!("cannot read {}: {error}", path.display())))?;
                let text = text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']);
                (text.into(), file.problem(format!("{} is empty; put the password in it", path.display())))
            }
            (_, _, Some(file)) => return Err(file.problem(twice())),
            (_, Some(env), _) => return Err(env.problem(twice())),
        };
        if secret.is_empty() { Err(if_empty) } else { Ok(Some(Secret(secret))) }
    }
}
