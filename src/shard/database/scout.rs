//! Looks for a promoted standby while the primary still answers, or hangs. Else routers could write to different hosts.

use std::time::Duration;

use tokio::time::sleep;

use super::Shard;

const TICK: Duration = Duration::from_secs(1);
/// Each look costs every other host a connection, so a healthy primary gets this many ticks.
const TICKS_OF_TRUST: usize = 5;

pub async fn run(shard: &Shard) -> ! {
    loop {
        for _ in 0..TICKS_OF_TRUST {
            sleep(TICK).await;
            if shard.is_doubtful() {
                break;
            }
        }
        if shard.move_to_successor().await {
            // Whatever commits on the former primary from now on is lost.
            shard.sever();
            shard.suspect.notify_one();
        }
    }
}
