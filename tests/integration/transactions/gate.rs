//! Stands between a router and its shards, and lets the requests on clients' connections through one write at a time.

use std::sync::Arc;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;

use crate::support::{Cluster, patiently};

/// Only the logins of clients' connections set this.
const POOLED: &[u8] = b"shardwire.multi_colo";

#[derive(Default)]
struct State {
    is_shut: bool,
    /// The shards of the requests that wait.
    waiting: Vec<usize>,
}

pub struct Gate {
    pub urls: Vec<String>,
    state: Arc<watch::Sender<State>>,
}

impl Gate {
    pub async fn before(cluster: &Cluster) -> Self {
        let mut gate = Self { urls: Vec::new(), state: Arc::default() };
        for (shard, url) in cluster.urls().into_iter().enumerate() {
            let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
            let address = url.rsplit('@').next().unwrap().split('/').next().unwrap().to_owned();
            gate.urls.push(url.replace(&address, &listener.local_addr().unwrap().to_string()));
            let state = Arc::clone(&gate.state);
            tokio::spawn(async move {
                while let Ok((router, _)) = listener.accept().await {
                    tokio::spawn(relay(router, address.clone(), shard, Arc::clone(&state)));
                }
            });
        }
        gate
    }

    pub fn shut(&self) {
        self.state.send_modify(|state| state.is_shut = true);
    }

    pub fn open(&self) {
        self.state.send_replace(State::default());
    }

    /// Waits until each of these shards has a request, and then lets those through.
    pub async fn pass(&self, shards: &[usize]) {
        self.wait_for(|waiting| shards.iter().all(|shard| waiting.contains(shard))).await;
        self.state.send_modify(|state| state.waiting.retain(|shard| !shards.contains(shard)));
    }

    pub async fn wait_for(&self, condition: impl Fn(&[usize]) -> bool) {
        let mut changes = self.state.subscribe();
        patiently("a request", changes.wait_for(|state| condition(&state.waiting))).await.unwrap();
    }
}

async fn relay(
    mut router: TcpStream,
    address: String,
    shard: usize,
    state: Arc<watch::Sender<State>>,
) -> std::io::Result<()> {
    let mut server = TcpStream::connect(address).await?;
    router.set_nodelay(true).and(server.set_nodelay(true))?;
    let ((mut from_router, mut to_router), (mut from_server, mut to_server)) = (router.split(), server.split());
    let requests = async {
        let (mut buffer, mut is_pooled) = (vec![0; 1 << 16], false);
        while let length @ 1.. = from_router.read(&mut buffer).await? {
            if is_pooled && state.borrow().is_shut {
                state.send_modify(|state| state.waiting.push(shard));
                _ = state.subscribe().wait_for(|state| !state.waiting.contains(&shard)).await;
            }
            is_pooled = is_pooled || buffer[..length].windows(POOLED.len()).any(|bytes| bytes == POOLED);
            to_server.write_all(&buffer[..length]).await?;
        }
        Ok(())
    };
    tokio::select! {
        ended = requests => ended,
        ended = tokio::io::copy(&mut from_server, &mut to_router) => ended.map(drop),
    }
}
