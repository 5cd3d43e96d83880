//! A workflow application that runs unchanged on one Postgres and through the router.
//!
//! With `scripts/demo` running: `cargo run --example workflow`.

mod flows;

use std::time::{Duration, Instant};

use clap::Parser;
use flows::{Filter, Flows, Id, NewWorkflow, Queue, Result};
use futures_util::future::try_join_all;

/// Takes one order through each feature, then runs many plain workflows.
#[derive(Parser)]
struct Args {
    #[arg(default_value = "postgres://postgres:demo@127.0.0.1:6432/demo")]
    url: String,
    #[arg(long, default_value_t = 200)]
    workflows: usize,
    /// Steps in each workflow
    #[arg(long, default_value_t = 3)]
    steps: i32,
    /// Connections that run workflows side by side
    #[arg(long, default_value_t = 4, value_parser = clap::value_parser!(u16).range(1..))]
    workers: u16,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let args = Args::parse();
    let run = format!("{:08x}", rand::random::<u32>());
    let mut flows = Flows::connect(&args.url).await?;
    flows.create_schema().await?;
    one_order(&mut flows, &Flows::connect(&args.url).await?, &run).await?;
    background_work(&mut flows, &run).await?;
    many_workflows(&args, &run).await
}

async fn one_order(flows: &mut Flows, customer: &Flows, run: &str) -> Result<()> {
    let order = Id::new("tenant-1", &format!("order-{run}"));
    flows.start(&order, NewWorkflow { name: "checkout", input: "2 lamps", ..NewWorkflow::default() }).await?;
    let checkout = async {
        let price = flows.step(&order, 1, || "40 EUR".to_owned()).await?;
        flows.write_stream(&order, "progress", "priced").await?;
        flows.set_event(&order, "price", &price).await?;
        let payment = flows.receive(&order, "payment").await?;
        flows.write_stream(&order, "progress", "paid").await?;
        let reminder = flows.start_child(&order, "reminder", "").await?;
        flows.cancel(&reminder).await?;
        flows.finish(&order, &payment).await
    };
    let pay = async {
        let price = customer.get_event(&order, "price").await?;
        customer.send(&order, "payment", &format!("paid {price}")).await
    };
    tokio::try_join!(checkout, pay)?;
    println!("{}: {:?}", order.id, customer.retrieve(&order).await?);
    println!("its progress: {:?}", customer.read_stream(&order, "progress").await?);
    Ok(())
}

async fn background_work(flows: &mut Flows, run: &str) -> Result<()> {
    let reports = Queue { name: "reports", concurrency: Some(1), ..Queue::default() };
    for key in ["tenant-1", "tenant-2", "tenant-3"] {
        flows.schedule(key, &format!("daily-{run}"), reports.name, Duration::from_secs(24 * 3600)).await?;
    }
    flows.fire_schedules().await?;
    for queued in flows.list(Filter { queued_in: Some(reports.name), ..Filter::default() }, None, 10).await? {
        println!("queued for {}: {}", queued.id.key, queued.id.id);
    }
    while let Some(report) = flows.dequeue(&reports, run).await? {
        flows.finish(&report, "sent").await?;
    }
    Ok(())
}

async fn many_workflows(args: &Args, run: &str) -> Result<()> {
    let workers = try_join_all((0..args.workers).map(|_| Flows::connect(&args.url))).await?;
    let started = Instant::now();
    let work = workers.into_iter().enumerate().map(async |(worker, mut flows)| {
        for n in (worker..args.workflows).step_by(args.workers.into()) {
            let id = Id::new(&format!("tenant-{}", n % 1000 + 1), &format!("{run}-{n}"));
            flows.start(&id, NewWorkflow { name: "count", ..NewWorkflow::default() }).await?;
            for step in 1..=args.steps {
                flows.step(&id, step, || step.to_string()).await?;
            }
            flows.finish(&id, "counted").await?;
        }
        Result::Ok(())
    });
    try_join_all(work).await?;
    println!("{} workflows of {} steps in {:.3} s", args.workflows, args.steps, started.elapsed().as_secs_f64());
    Ok(())
}
