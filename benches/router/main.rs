//! Measures the router beside PgBouncer, a bare byte relay and plain Postgres. `docs/performance.md` has the method.
//!
//! Arguments name the benchmarks to run; none means all.

mod baseline;
mod bulk;
mod capacity;
mod crossing;
mod dbos;
mod delay;
mod fanout;
mod keyed;
mod keys;
mod pgbench;
mod plot;
mod proxy;
mod relay;
mod replicas;
mod report;
mod schema;
#[allow(dead_code, unused_imports)]
#[path = "../../tests/integration/support/mod.rs"]
mod support;
mod workflows;
mod workloads;

use self::report::Report;
use self::support::Postgres;

const BENCHMARKS: [&str; 21] = [
    "select",
    "tls",
    "latency",
    "transaction",
    "result",
    "baseline",
    "crossing",
    "beside",
    "delay",
    "page",
    "copy",
    "keys",
    "scaling",
    "routers",
    "replicas",
    "idle",
    "statements",
    "memory",
    "schema",
    "workflows",
    "dbos",
];

fn main() {
    let arguments: Vec<_> = std::env::args().skip(1).filter(|argument| argument != "--bench").collect();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    if let [role, listen, upstream] = &arguments[..]
        && role == relay::ARGUMENT
    {
        return runtime.block_on(relay::run(listen, upstream));
    }
    if let Some(unknown) = arguments.iter().find(|name| !BENCHMARKS.contains(&name.as_str())) {
        eprintln!("there is no benchmark named {unknown}; choose from: {}", BENCHMARKS.join(" "));
        std::process::exit(2);
    }
    let server = Postgres::new(&["max_connections = 600", "shared_buffers = 512MB", "shared_preload_libraries = ''"]);
    let mut report = Report::default();
    for name in
        BENCHMARKS.into_iter().filter(|name| arguments.is_empty() || arguments.iter().any(|asked| asked == name))
    {
        println!("\n## {name}");
        runtime.block_on(run(name, &server, &mut report));
    }
    if let Ok(path) = std::env::var("PLOT") {
        std::fs::write(path, plot::draw(&report.plotted)).unwrap();
    }
}

async fn run(name: &str, server: &Postgres, report: &mut Report) {
    match name {
        "select" => keyed::select(server, report).await,
        "tls" => keyed::tls(server).await,
        "latency" => keyed::latency(server, report).await,
        "transaction" => keyed::transaction(server, report).await,
        "result" => keyed::large_result(server, report).await,
        "baseline" => baseline::compare(server).await,
        "crossing" => crossing::beside_one_postgres(server).await,
        "beside" => crossing::reads_beside_commits(server).await,
        "delay" => crossing::with_delay(server).await,
        "page" => fanout::page(server).await,
        "copy" => bulk::copy(server).await,
        "keys" => keys::costs(server).await,
        "scaling" => fanout::scaling(server).await,
        "routers" => fanout::two_routers(server).await,
        "replicas" => replicas::reads().await,
        "idle" => capacity::idle_clients(server).await,
        "statements" => capacity::distinct_statements(server).await,
        "memory" => bulk::memory(server).await,
        "schema" => schema::changes().await,
        "dbos" => dbos::run(server).await,
        _ => workflows::run(server).await,
    }
}
