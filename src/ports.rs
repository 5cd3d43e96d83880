//! The listening sockets, and how a second router comes to share them.
//!
//! A router that finds its port taken asks the holder for the socket itself, over a Unix socket named after the
//! address. Both then accept from one queue, so either can stop without a connection being refused or reset. With
//! `SO_REUSEPORT` each would have its own queue, reset at the close, and a router for other shards could join unseen.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};
use tokio::net::{TcpListener, TcpSocket, UnixListener, UnixStream};
use tokio::task::JoinSet;

use super::router::Router;
use shardwire_base::error::{Error, Result};
use shardwire_base::sqlstate;
use shardwire_session::service::Service;

const BACKLOG: u32 = 4096;
const ANSWER_WITHIN: Duration = Duration::from_secs(5);
/// Accepting fails when file descriptors run out, and trying again at once would only spin.
pub const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(50);

/// What a router serves. Only one that serves the same may share its ports.
#[derive(Serialize, Deserialize)]
struct PortClaim {
    listen: SocketAddr,
    /// The identity of the shards behind each database name.
    clusters: BTreeMap<String, String>,
}

impl PortClaim {
    fn of(router: &Router) -> Self {
        let cluster = |service: &Arc<Service>| {
            (service.database.name().to_owned(), service.database.topology().cluster_id.clone())
        };
        Self { listen: router.config().server.listen, clusters: router.services().iter().map(cluster).collect() }
    }

    /// Fails unless the two routers serve the same shards. Only the databases that both have are compared, since a
    /// reload may add or remove some.
    fn check_agrees(&self, holder: &Self) -> io::Result<()> {
        let shared = self.clusters.iter().filter_map(|(name, id)| Some(holder.clusters.get(name)? == id));
        if shared.reduce(|all, same| all && same) != Some(true) {
            return Err(io::Error::other("The router on that port serves other shards."));
        }
        if self.listen != holder.listen {
            return Err(io::Error::other(format!("The router that takes clients on {} uses it.", holder.listen)));
        }
        Ok(())
    }
}

/// Offers one listening socket to later routers, until it is dropped.
#[derive(Default)]
pub struct Offer {
    socket: Option<(OwnedFd, UnixListener)>,
    /// One task for each router that shares the socket; it ends when that router lets go.
    peers: JoinSet<()>,
}

pub async fn listen(address: SocketAddr, router: &Router) -> Result<(TcpListener, Offer)> {
    let failed =
        |cause: io::Error| Error::new(sqlstate::SYSTEM_ERROR, format!("could not listen on {address}: {cause}"));
    match bind(address) {
        Err(taken) if taken.kind() == io::ErrorKind::AddrInUse => {
            let shared = join(address, router).await.map_err(|cause| {
                let hint = "Stop what holds the port, or give this router another in [server].";
                failed(taken).with_detail(cause.to_string()).with_hint(hint)
            })?;
            tracing::info!(%address, "sharing the port with a running router; stop that one to take over");
            Ok(shared)
        }
        bound => {
            let listener = bound.map_err(failed)?;
            let offer = Offer::of(&listener).unwrap_or_else(|error| {
                tracing::warn!(%address, %error, "no other router will be able to take over this port");
                Offer::default()
            });
            Ok((listener, offer))
        }
    }
}

fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.set_keepalive(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

/// The name of the Unix socket on which the port is offered. Linux's abstract namespace has the same scope as the port,
/// and leaves no file behind.
fn meeting_place(address: SocketAddr) -> String {
    format!("\0shardwire/{address}")
}

fn check_same_user(peer: &UnixStream) -> io::Result<()> {
    let is_ours = peer.peer_cred()?.uid() == rustix::process::geteuid().as_raw();
    is_ours.then_some(()).ok_or_else(|| io::Error::other("The router on that port runs as another user."))
}

async fn join(address: SocketAddr, router: &Router) -> io::Result<(TcpListener, Offer)> {
    let holder = UnixStream::connect(meeting_place(address)).await;
    let holder = holder.map_err(|_| io::Error::other("What holds the port is not a router that could share it."))?;
    check_same_user(&holder)?;
    let holder = holder.into_std()?;
    let (holder, [socket, meeting], theirs) = tokio::task::spawn_blocking(move || receive(holder)).await??;
    PortClaim::of(router).check_agrees(&theirs)?;
    let listener = TcpListener::from_std(socket.try_clone()?.into())?;
    let mut offer = Offer { socket: Some((socket, UnixListener::from_std(meeting.into())?)), peers: JoinSet::new() };
    offer.peers.spawn(until_closed(UnixStream::from_std(holder)?));
    Ok((listener, offer))
}

fn receive(
    holder: std::os::unix::net::UnixStream,
) -> io::Result<(std::os::unix::net::UnixStream, [OwnedFd; 2], PortClaim)> {
    let silent = || io::Error::other("The router on that port did not hand it over.");
    holder.set_nonblocking(false)?;
    holder.set_read_timeout(Some(ANSWER_WITHIN))?;
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    rustix::net::recvmsg(&holder, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::empty())
        .map_err(|_| silent())?;
    let Some(RecvAncillaryMessage::ScmRights(sockets)) = control.drain().next() else { return Err(silent()) };
    let sockets = sockets.collect::<Vec<_>>().try_into().map_err(|_| silent())?;
    let mut line = String::new();
    BufReader::new(&holder).read_line(&mut line)?;
    holder.set_nonblocking(true)?;
    Ok((holder, sockets, serde_json::from_str(&line)?))
}

async fn send(peer: &mut UnixStream, socket: &OwnedFd, meeting: &UnixListener, purpose: &PortClaim) -> io::Result<()> {
    check_same_user(peer)?;
    let sockets = [socket.as_fd(), meeting.as_fd()];
    let send_sockets = || {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&sockets));
        Ok(rustix::net::sendmsg(&*peer, &[IoSlice::new(&[0])], &mut control, SendFlags::empty())?)
    };
    peer.async_io(Interest::WRITABLE, send_sockets).await?;
    peer.write_all(format!("{}\n", serde_json::to_string(purpose)?).as_bytes()).await
}

async fn until_closed(mut peer: UnixStream) {
    _ = peer.read_u8().await;
}

impl Offer {
    fn of(listener: &TcpListener) -> io::Result<Self> {
        let meeting = UnixListener::bind(meeting_place(listener.local_addr()?))?;
        Ok(Self { socket: Some((listener.as_fd().try_clone_to_owned()?, meeting)), peers: JoinSet::new() })
    }

    /// Answers the routers that ask, for as long as it is polled.
    pub async fn keep_open(&mut self, router: &Router) {
        loop {
            self.answer_one(router).await;
        }
    }

    /// Withdraws the offer as soon as another router serves the socket.
    pub async fn until_taken(mut self, router: &Router) {
        while !self.is_shared() {
            self.answer_one(router).await;
        }
    }

    pub fn is_shared(&mut self) -> bool {
        self.forget_departed();
        !self.peers.is_empty()
    }

    fn forget_departed(&mut self) {
        while self.peers.try_join_next().is_some() {}
    }

    async fn answer_one(&mut self, router: &Router) {
        self.forget_departed();
        let Some((socket, meeting)) = &self.socket else { return std::future::pending().await };
        let Ok((mut peer, _)) = meeting.accept().await else { return tokio::time::sleep(PAUSE_AFTER_FAILURE).await };
        match send(&mut peer, socket, meeting, &PortClaim::of(router)).await {
            Ok(()) => _ = self.peers.spawn(until_closed(peer)),
            Err(error) => tracing::warn!(%error, "did not share the port with a process that asked for it"),
        }
    }
}
