//! Lets a test stop the router at a named step. Without the `fail-points` feature none of it is compiled in.
//!
//! `SHARDWIRE_FAIL_POINTS` holds `step=action` pairs, separated by commas. The action `exit` ends the process at once,
//! as SIGKILL would, and `panic` panics. `wait:FILE` creates `FILE.reached` and blocks the step until `FILE` exists.

#[cfg(not(feature = "fail-points"))]
pub async fn reach(_step: &str) {}

#[cfg(feature = "fail-points")]
pub async fn reach(step: &str) {
    let chosen = std::env::var("SHARDWIRE_FAIL_POINTS").unwrap_or_default();
    let Some(action) = chosen.split(',').find_map(|pair| pair.strip_prefix(step)?.strip_prefix('=')) else {
        return;
    };
    tracing::warn!(step, action, "reached a fail point");
    assert!(action != "panic", "the fail point {step} was reached");
    let Some(release) = action.strip_prefix("wait:") else {
        std::process::exit(137);
    };
    if let Err(error) = std::fs::write(format!("{release}.reached"), step) {
        tracing::error!(%error, "cannot mark the fail point as reached");
    }
    while !std::path::Path::new(release).exists() {
        tokio::time::sleep(std::time::Duration::from_millis(10)).await;
    }
}
