//! The workflow example, straight at one Postgres and through the router.

use std::path::Path;

use tokio::process::Command;

use crate::proxy;
use crate::report::{Series, alternate};
use crate::support::Postgres;

const WORKFLOWS: u32 = 2000;
const FEW_STEPS: u32 = 1;
const MANY_STEPS: u32 = 11;

/// Returns workflows a second.
async fn run_example(url: &str, steps: u32) -> f64 {
    let example = Path::new(env!("CARGO_BIN_EXE_shardwire")).with_file_name("examples/workflow");
    let numbers = [("--workflows", WORKFLOWS), ("--steps", steps), ("--workers", 16)];
    let mut command = Command::new(example);
    command.arg(url).args(numbers.map(|(flag, number)| format!("{flag}={number}")));
    let output = command.output().await.expect("scripts/bench builds the workflow example");
    assert!(output.status.success(), "the example failed: {}", String::from_utf8_lossy(&output.stderr));
    let seconds: f64 =
        String::from_utf8(output.stdout).unwrap().split_whitespace().nth_back(1).unwrap().parse().unwrap();
    f64::from(WORKFLOWS) / seconds
}

pub async fn run(server: &Postgres) {
    let ((_shards, router), whole) = (proxy::loaded_router(server, 2, "").await, proxy::cluster(server, 1).await);
    let mut cpu = [Series::default(), Series::default()];
    let [few, many, direct_few, direct_many] = alternate(async |which| {
        let steps = [FEW_STEPS, MANY_STEPS][which % 2];
        let Some(cpu) = cpu.get_mut(which) else { return run_example(&whole.url(0), steps).await };
        let before = router.cpu();
        let rate = run_example(&router.url, steps).await;
        cpu.0.push((router.cpu() - before) / f64::from(WORKFLOWS));
        rate
    })
    .await;
    for (steps, through, direct) in [(FEW_STEPS, few, direct_few), (MANY_STEPS, many, direct_many)] {
        println!(
            "Workflows of {steps} steps a second: router {through:.0}, direct {direct:.0}, ratio {}",
            through.over(&direct)
        );
    }
    let step = cpu[1].with(&cpu[0], |many, few| (many - few) / f64::from(MANY_STEPS - FEW_STEPS));
    println!("Router CPU: {:.0} µs for a workflow of one step, {step:.0} µs for each further step", cpu[0]);
}
