//! Runs every case in `tests/cases` in each protocol mode. `CASES=file` or `CASES=file:words` picks some.

use std::cmp::Reverse;
use std::path::Path;
use std::{fs, thread};

use parking_lot::Mutex;
use tokio::runtime;
use tokio::sync::OnceCell;

use super::answer::{Compare, MODES, Mode, Statement};
use super::case_file::{Case, CaseFile, Flag};
use super::fixture::{Fixture, STANDARD, Template};

/// Each gets a thread, and with it a server. On a shared one, a file that drops its databases would wait for the `COPY`
/// of another, and keep that from being sent.
const FILES_AT_ONCE: usize = 4;

#[test]
fn case_files_get_the_answers_of_plain_postgres() {
    let filter = std::env::var("CASES").unwrap_or_default();
    let (stem, words) = filter.split_once(':').unwrap_or((&filter, ""));
    let folder = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/cases")).unwrap();
    let mut paths: Vec<_> = folder.map(|entry| entry.unwrap().path()).collect();
    paths.retain(|path| stem.is_empty() || path.file_stem().is_some_and(|name| name == stem));
    // The longest first, so that none runs alone at the end.
    paths.sort_by_cached_key(|path| Reverse(fs::metadata(path).unwrap().len()));
    let queue = Mutex::new(paths.iter());
    let run_files = || -> Vec<bool> {
        let runtime = runtime::Builder::new_current_thread().enable_all().build().unwrap();
        std::iter::from_fn(|| queue.lock().next()).flat_map(|path| runtime.block_on(run_file(path, words))).collect()
    };
    let passed: Vec<bool> = thread::scope(|scope| {
        let threads = [(); FILES_AT_ONCE].map(|()| scope.spawn(run_files));
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    let failed = passed.iter().filter(|&&passed| !passed).count();
    assert!(!passed.is_empty(), "no case matches CASES={filter}");
    assert!(failed == 0, "{failed} of {} cases failed", passed.len());
}

/// Returns whether each case whose name has these words passed.
async fn run_file(path: &Path, words: &str) -> Vec<bool> {
    let file = CaseFile::parse(&fs::read_to_string(path).unwrap());
    let mut fixture = Fixture::new(&STANDARD, &file.setup).await;
    let template = OnceCell::new();
    let fresh = async || template.get_or_init(|| Template::new(&STANDARD, &file.setup)).await.copy().await;
    let mut passed = Vec::new();
    for case in file.cases.iter().filter(|case| case.name.contains(words)) {
        let outcome = run_in_each_mode(case, &mut fixture, &fresh).await;
        passed.push(outcome.is_ok());
        if let Err(problem) = outcome {
            println!("{}:{}: {}\n{problem}\n", path.file_name().unwrap().display(), case.line, case.name);
        }
        if !fixture.router.is_running() {
            println!("the router exited:\n{}", fixture.router.log());
            fixture.router.restart().await;
        }
    }
    passed
}

async fn run_in_each_mode(case: &Case, shared: &mut Fixture, fresh: impl AsyncFn() -> Fixture) -> Result<(), String> {
    assert!(!case.statements.is_empty(), "the case at line {} is empty", case.line);
    let stores = case.has(Flag::Writes) || case.has(Flag::Schema) || case.has(Flag::Refused);
    for &mode in if case.has(Flag::Simple) { &MODES[..1] } else { &MODES } {
        let mut own = if case.has(Flag::Schema) { Some(fresh().await) } else { None };
        let fixture = own.as_mut().unwrap_or(shared);
        let mut outcome = run(case, mode, fixture).await;
        if stores {
            outcome = outcome.and(fixture.check_stored().await);
        }
        if stores && own.is_none() {
            shared.restore().await;
        }
        outcome.map_err(|problem| format!("{mode:?} mode: {problem}"))?;
    }
    Ok(())
}

async fn run(case: &Case, mode: Mode, fixture: &Fixture) -> Result<(), String> {
    let (mut router, mut plain) = (fixture.router_session().await, fixture.plain_session().await);
    let mut has_failed = false;
    for (index, statement) in case.statements.iter().enumerate() {
        let blame = |problem: String| format!("{}\n{problem}", statement.inlined());
        if case.has(Flag::OneShard) {
            fixture.cluster.forget_statements().await;
        }
        let answer = router.ask(statement, mode).await;
        if case.has(Flag::Refused) && index + 1 == case.statements.len() {
            let problem = format!("is not refused with a hint: {:?} {:?}", answer.outline, answer.error_message());
            return if answer.is_refusal() { Ok(()) } else { Err(blame(problem)) };
        }
        let expected = plain.ask(statement, mode).await;
        match expected.error_message() {
            Some(error) if !case.has(Flag::Fails) => return Err(blame(format!("fails in Postgres with {error}"))),
            error => has_failed |= error.is_some(),
        }
        answer.check_against(&expected, comparison(case, statement)).map_err(blame)?;
        if case.has(Flag::OneShard) {
            let shards = fixture.cluster.shards_that_ran(&fixture.original.pattern()).await;
            if shards.len() > 1 {
                return Err(blame(format!("ran on the shards {shards:?}")));
            }
        }
    }
    if case.has(Flag::Fails) && !has_failed { Err("nothing fails in Postgres".to_owned()) } else { Ok(()) }
}

fn comparison(case: &Case, statement: &Statement) -> Compare {
    if case.has(Flag::RowCount) {
        Compare::Count
    } else if case.has(Flag::Ordered) || (statement.is_ordered() && !case.has(Flag::Unordered)) {
        Compare::InOrder
    } else {
        Compare::AnyOrder
    }
}
