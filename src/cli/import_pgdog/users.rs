//! PgDog has an entry for each user and database. No user gains a database, or a role on it, that it lacked.

use serde::Serialize;

use super::databases::ImportedDatabase;
use super::section::{Notes, Section};
use shardwire_base::error::Result;
use shardwire_cluster::config::{Login, Password};
use shardwire_cluster::store::random_token;

#[derive(Default, Serialize)]
pub struct UserSection {
    name: String,
    password: String,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    admin: bool,
    databases: Vec<String>,
    shard_user: Option<String>,
    shard_password: Option<String>,
}

/// One user's access to one database.
struct Grant {
    place: String,
    user: String,
    password: Option<String>,
    database: String,
    /// By shard.
    logins: Vec<Login>,
    /// Whether those are the logins of the shard URLs.
    is_owner: bool,
}

/// The first user of each database becomes its owner.
pub fn convert(
    entries: Vec<Section>,
    admin: Section,
    databases: &mut [ImportedDatabase],
    notes: &mut Notes,
) -> Result<Vec<UserSection>> {
    let mut grants = Vec::new();
    for entry in entries {
        grants.extend(read(entry, databases, notes)?);
    }
    grants.sort_by(|a, b| a.user.cmp(&b.user));
    let mut users: Vec<_> = grants.chunk_by(|a, b| a.user == b.user).filter_map(|same| merge(same, notes)).collect();
    add_admin(admin, &mut users, notes)?;
    for ImportedDatabase { name, owner, .. } in databases.iter() {
        if owner.is_none() {
            notes.advise(format!("Database {name:?} has no user: add one, and check the role in its shard URLs."));
        }
    }
    if users.is_empty() {
        notes.advise("A config needs a user, so it has \"postgres\" with a random password and no database.");
        users.push(UserSection { name: "postgres".into(), password: random_token(), ..UserSection::default() });
    }
    Ok(users)
}

fn read(mut entry: Section, databases: &mut [ImportedDatabase], notes: &mut Notes) -> Result<Vec<Grant>> {
    let user = entry.required("name")?;
    let mut passwords =
        entry.text("password")?.into_iter().chain(entry.names("passwords")?).filter(|text| !text.is_empty());
    let password = passwords.next();
    if passwords.next().is_some() {
        notes.dropped(format!("{entry}: further passwords of user {user:?}"), "a user has only one");
    }
    let login = Login {
        role: entry.text("server_user")?.unwrap_or_else(|| user.clone()),
        password: entry.text("server_password")?.or_else(|| password.clone()).map(Password::text),
    };
    let mut names = entry.names("databases")?;
    names.extend(entry.text("database")?);
    if entry.flag("all_databases")? {
        names = databases.iter().map(|database| database.name.clone()).collect();
    }
    if names.is_empty() {
        notes.dropped(format!("{entry}: user {user:?}"), "it names no database");
    }
    let mut grants = Vec::new();
    for name in names {
        let place = format!("{entry}: user {user:?} of database {name:?}");
        let Some(database) = databases.iter_mut().find(|database| database.name == name) else {
            notes.dropped(place, "the config has no such database");
            continue;
        };
        let (owner, logins) = (database.owner.get_or_insert_with(|| login.clone()).clone(), database.logins(&login));
        let is_owner = logins == database.logins(&owner);
        grants.push(Grant { place, user: user.clone(), password: password.clone(), database: name, logins, is_owner });
    }
    entry.accept("pooler_mode", &["transaction"]);
    entry.finish(notes);
    Ok(grants)
}

/// Merges one user's grants. A user here has one password and at most one shard role, so grants that differ are
/// dropped.
fn merge(grants: &[Grant], notes: &mut Notes) -> Option<UserSection> {
    let Grant { user, password, .. } = grants.first()?;
    let own_login = grants.iter().find(|grant| !grant.is_owner).and_then(|grant| grant.logins.first());
    let mut databases = Vec::new();
    for grant in grants {
        if grant.password != *password {
            notes.dropped(&grant.place, "it has another password there, and a user has only one");
        } else if own_login.is_some_and(|own| grant.logins.iter().any(|login| login != own)) {
            notes.dropped(&grant.place, "it has several logins on the shards, and a user has only one");
        } else {
            databases.push(grant.database.clone());
        }
    }
    if databases.is_empty() {
        return None;
    }
    let password = password.clone().unwrap_or_else(|| {
        notes.advise(format!("User {user:?} had no password and now has a random one: set it."));
        random_token()
    });
    Some(UserSection {
        name: user.clone(),
        password,
        admin: false,
        databases,
        shard_user: own_login.map(|login| login.role.clone()),
        shard_password: own_login.and_then(|login| Some(login.password.as_ref()?.as_text()?.into())),
    })
}

fn add_admin(mut admin: Section, users: &mut Vec<UserSection>, notes: &mut Notes) -> Result<()> {
    // Without a password, PgDog lets nobody in.
    if let Some(password) = admin.text("password")? {
        let name = admin.text("user")?.unwrap_or_else(|| "admin".into());
        match users.iter_mut().find(|user| user.name == name) {
            None => users.push(UserSection { name, password, admin: true, ..UserSection::default() }),
            Some(user) if user.password == password => user.admin = true,
            Some(_) => notes.dropped(format!("{admin}: user {name:?}"), "a user of that name has another password"),
        }
    }
    admin.finish(notes);
    Ok(())
}
