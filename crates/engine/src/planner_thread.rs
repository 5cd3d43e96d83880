//! Runs the planner on a thread of its own, where it can wait for the answers to its questions and holds up no client.

use std::sync::Arc;
use std::sync::mpsc as blocking;

use tokio::sync::mpsc;
use tokio::task::JoinHandle;

use shardwire_base::error::{Error, Result};
use shardwire_base::placement::ShardMap;
use shardwire_catalog::Catalog;
use shardwire_planner::{self as planner, Answer, Context, Plan, Probes, Question};
use shardwire_sql::lexer::{OwnedStatement, Statement};

/// Dropping it makes the planner's next question fail, which ends the thread's work.
pub struct Planning {
    questions: mpsc::UnboundedReceiver<Question>,
    answers: blocking::Sender<Answer>,
    planned: JoinHandle<Result<Plan>>,
}

impl Planning {
    pub fn start(
        statement: &Statement<'_>,
        catalog: Arc<Catalog>,
        map: ShardMap,
        search_path: Vec<String>,
        types: Vec<u32>,
    ) -> Self {
        let statement = OwnedStatement::from_statement(statement, statement.text, 0);
        let ((asked, questions), (answers, answered)) = (mpsc::unbounded_channel(), blocking::channel());
        let planned = tokio::task::spawn_blocking(move || {
            let ask = move |question| asked.send(question).ok().and_then(|()| answered.recv().ok());
            let mut probes =
                Probes::new(move |question| ask(question).ok_or_else(|| Error::internal("planning was abandoned")));
            let context = Context { catalog: &catalog, map: &map, search_path: &search_path, parameter_types: &types };
            planner::plan(&statement.statement(), &context, &mut probes)
        });
        Self { questions, answers, planned }
    }

    /// `None` once the planner has finished. Each question must be answered before the next.
    pub async fn question(&mut self) -> Option<Question> {
        self.questions.recv().await
    }

    pub fn answer(&self, answer: Answer) {
        // The planner is gone only if it has panicked, which `finish` passes on.
        _ = self.answers.send(answer);
    }

    pub async fn finish(self) -> Result<Plan> {
        self.planned.await.map_err(|error| match error.try_into_panic() {
            Ok(panic) => std::panic::resume_unwind(panic),
            Err(_) => Error::internal("planning was abandoned"),
        })?
    }
}
