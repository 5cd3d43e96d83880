//! Many sends and receives in one system call, through Linux's io_uring. None of them waits, so none outlives the call.

use std::os::fd::RawFd;

pub(super) const MOST_CALLS: usize = 64;

#[cfg_attr(not(target_os = "linux"), expect(dead_code))]
pub(super) enum Transfer<'a> {
    Send(RawFd, &'a [u8]),
    Receive(RawFd, &'a mut [u8]),
}

/// One worker's io_uring. After a failure it transfers nothing, and the streams make their own system calls.
#[cfg_attr(test, derive(Default))]
pub(super) struct Ring {
    #[cfg(target_os = "linux")]
    uring: Option<io_uring::IoUring>,
}

#[cfg(not(target_os = "linux"))]
impl Ring {
    pub fn open() -> std::io::Result<Self> {
        Err(std::io::ErrorKind::Unsupported.into())
    }

    pub fn transfer(&mut self, _: &mut [(usize, Transfer<'_>)]) -> [usize; MOST_CALLS] {
        [0; MOST_CALLS]
    }
}

#[cfg(target_os = "linux")]
impl Ring {
    /// Opens a ring that only this thread may use. It fails before Linux 6.0, and where io_uring is forbidden, as by
    /// Docker's default.
    pub fn open() -> std::io::Result<Self> {
        let uring = io_uring::IoUring::builder().setup_single_issuer().setup_submit_all().build(MOST_CALLS as u32)?;
        Ok(Self { uring: Some(uring) })
    }

    /// Returns how many bytes each transfer moved, at the index given with that transfer: 0 if it failed or was not
    /// made.
    pub fn transfer(&mut self, transfers: &mut [(usize, Transfer<'_>)]) -> [usize; MOST_CALLS] {
        use io_uring::opcode::{Recv, Send};
        use io_uring::types::Fd;

        let mut counts = [0; MOST_CALLS];
        let Some(uring) = self.uring.as_mut().filter(|_| transfers.len() > 1) else { return counts };
        let mut submissions = uring.submission();
        for (place, transfer) in transfers {
            let entry = match transfer {
                Transfer::Send(fd, bytes) => Send::new(Fd(*fd), bytes.as_ptr(), bytes.len() as u32)
                    .flags(libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL)
                    .build(),
                Transfer::Receive(fd, buffer) => {
                    Recv::new(Fd(*fd), buffer.as_mut_ptr(), buffer.len() as u32).flags(libc::MSG_DONTWAIT).build()
                }
            };
            // SAFETY: the buffers are borrowed until this function returns. By then every entry has either completed,
            // or was never taken by the kernel and is dropped with the ring.
            _ = unsafe { submissions.push(&entry.user_data(*place as u64)) };
        }
        let queued = submissions.len();
        drop(submissions);
        let outcome = uring.submit();
        let taken = queued - uring.submission().len();
        // With MSG_DONTWAIT they are complete by now, but safety must not rest on that.
        while uring.completion().len() < taken {
            std::thread::yield_now();
        }
        for done in uring.completion() {
            counts[done.user_data() as usize] = usize::try_from(done.result()).unwrap_or(0);
        }
        if taken < queued {
            tracing::warn!(?outcome, "io_uring failed, so this worker goes on without it");
            self.uring = None;
        }
        counts
    }
}
