//! Random reads and writes, each decided by its seed alone. `QUERIES=n` runs more of them, and `SEED=n` picks the first.
//!
//! Every query has one right answer: a limit follows a total order, and equal values look the same.

mod aggregate;
mod change;
mod expression;
mod from;
mod query;
mod tables;

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use self::query::Query;
use super::answer::{Answer, Compare, MODES, Mode, Session, Statement};
use super::fixture::{Fixture, STANDARD, Variant};

const THREE_SHARDS: Variant = Variant {
    more_schema: include_str!("schema.sql"),
    more_rows: "INSERT INTO visits SELECT shard_key, id, due FROM tickets WHERE urgent AND due IS NOT NULL; ANALYZE",
    ..STANDARD
};
/// With so little memory, most exchanges are spooled on the shards.
const FIVE_SHARDS: Variant = Variant {
    shards: 5,
    database_options: "LOCALE_PROVIDER icu ICU_LOCALE 'en-US'",
    server_options: "gather_bytes_per_statement = 6000",
    ..THREE_SHARDS
};
const VARIANTS: [Variant; 2] = [THREE_SHARDS, FIVE_SHARDS];
/// Makes every other table look large, so that the plans for large tables are tried too.
const INFLATE_STATISTICS: &str = "ANALYZE;
    UPDATE pg_class SET reltuples = reltuples * 3000 WHERE relnamespace = 'public'::regnamespace AND length(relname) % 2 = 1";

#[tokio::test]
async fn generated_queries_get_the_answers_of_plain_postgres() {
    let number = |name, default: usize| std::env::var(name).map_or(default, |text| text.parse().unwrap());
    let (first, count) = (number("SEED", 0), number("QUERIES", 1000));
    let (mut same, mut refused, mut wrong) = (0, 0, 0);
    for (index, variant) in VARIANTS.iter().enumerate() {
        let mut fixture = Fixture::new(variant, &[]).await;
        fixture.cluster.stop_tracking().await;
        if variant.shards == FIVE_SHARDS.shards {
            fixture.cluster.on_each(INFLATE_STATISTICS).await;
        }
        let (mut router, mut plain) = (fixture.router_session().await, fixture.plain_session().await);
        for seed in (first..first + count).filter(|seed| seed % VARIANTS.len() == index) {
            let (script, mode) = (Generator::script(seed), MODES[seed % MODES.len()]);
            let Err((answer, problem)) = compare(&script, mode, &mut router, &mut plain).await else {
                same += 1;
                continue;
            };
            let (verdict, tally) = if answer.is_refusal() { ("refused", &mut refused) } else { ("wrong", &mut wrong) };
            *tally += 1;
            println!("{verdict}: SEED={seed}, {} shards, {mode:?} mode", variant.shards);
            script.iter().for_each(|statement| println!("{};", statement.inlined()));
            println!("{problem}\n");
            if !fixture.router.is_running() {
                fixture.router.restart().await;
            }
            (router, plain) = (fixture.router_session().await, fixture.plain_session().await);
        }
    }
    println!("{count} generated queries: {same} same, {refused} refused, {wrong} wrong");
    assert!(wrong == 0, "{wrong} wrong answers");
    assert!(refused * 50 < count, "2% or more were refused");
}

/// Stops at the first answer that differs.
async fn compare(
    script: &[Statement],
    mode: Mode,
    router: &mut Session,
    plain: &mut Session,
) -> Result<(), (Answer, String)> {
    for statement in script {
        let (answer, expected) = (router.ask(statement, mode).await, plain.ask(statement, mode).await);
        assert_eq!(expected.error_message(), None, "not valid: {}", statement.inlined());
        let compare = if statement.is_ordered() { Compare::InOrder } else { Compare::AnyOrder };
        answer.check_against(&expected, compare).map_err(|problem| (answer, problem))?;
    }
    Ok(())
}

struct Generator {
    random: StdRng,
    parameters: Vec<Option<String>>,
    /// How many aliases have been handed out.
    aliases: usize,
    /// How many more subqueries the statement may get.
    subqueries: usize,
    /// The CTEs in scope, each with its name in the place of its SQL.
    ctes: Vec<Query>,
}

impl Generator {
    /// A read, or a write in a transaction that reads the table back and is rolled back.
    fn script(seed: usize) -> Vec<Statement> {
        let mut random = StdRng::seed_from_u64(seed as u64);
        let subqueries = random.random_range(0..=3);
        let mut generator = Self { random, parameters: Vec::new(), aliases: 0, subqueries, ctes: Vec::new() };
        let with = generator.maybe(30, Self::with_clause);
        if generator.chance(88) {
            let sql = with + &generator.top_level();
            return vec![Statement { sql, parameters: generator.parameters, ..Statement::default() }];
        }
        let (sql, checks) = generator.change();
        let write = Statement { sql: with + &sql, parameters: generator.parameters, ..Statement::default() };
        let after = checks.iter().chain(&["ROLLBACK"]).map(|sql| Statement::new(sql));
        [Statement::new("BEGIN"), write].into_iter().chain(after).collect()
    }

    fn below(&mut self, limit: usize) -> usize {
        self.random.random_range(0..limit)
    }

    fn chance(&mut self, percent: usize) -> bool {
        self.below(100) < percent
    }

    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices.choose(&mut self.random).unwrap().clone()
    }

    /// From one to `most` things.
    fn some<T>(&mut self, most: usize, mut make: impl FnMut(&mut Self) -> T) -> Vec<T> {
        (0..=self.below(most)).map(|_| make(self)).collect()
    }

    /// The text with this chance, else nothing.
    fn maybe(&mut self, percent: usize, make: impl FnOnce(&mut Self) -> String) -> String {
        if self.chance(percent) { make(self) } else { String::new() }
    }

    fn alias(&mut self) -> String {
        self.aliases += 1;
        format!("t{}", self.aliases)
    }

    fn may_nest(&mut self, percent: usize) -> bool {
        let nests = self.subqueries > 0 && self.chance(percent);
        self.subqueries -= usize::from(nests);
        nests
    }
}
