//! Survives a file that is cut short while it is mapped, as when a training job saves over it.
//!
//! Reading a page that the file no longer has raises SIGBUS, which would end the process, and with it a notebook. The
//! handler puts zeros in place of that mapping, and counts the event. Whatever was computed since is then thrown away.
//! A signal at any other address goes to the handler that the program had before.

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

/// A handler can neither lock nor allocate, so the mappings are listed in a fixed table.
const MOST_MAPPINGS: usize = 1024;

static MAPPINGS: [Slot; MOST_MAPPINGS] = [const { Slot::free() }; MOST_MAPPINGS];
static LOSSES: AtomicUsize = AtomicUsize::new(0);
static EARLIER_HANDLER: OnceLock<libc::sigaction> = OnceLock::new();

struct Slot {
    /// Zero while the slot is free.
    start: AtomicUsize,
    /// Zero unless `start` is that of a live mapping.
    len: AtomicUsize,
}

impl Slot {
    const fn free() -> Slot {
        Slot {
            start: AtomicUsize::new(0),
            len: AtomicUsize::new(0),
        }
    }
}

/// It must be dropped before its mapping is.
pub struct Watch(&'static Slot);

impl Watch {
    /// `None` if the table is full.
    pub fn new(mapping: &memmap2::Mmap) -> Option<Watch> {
        EARLIER_HANDLER.get_or_init(install_handler);

        let start = mapping.as_ptr().expose_provenance();
        let claims = |slot: &&Slot| {
            slot.start
                .compare_exchange(0, start, SeqCst, SeqCst)
                .is_ok()
        };
        let slot = MAPPINGS.iter().find(claims)?;
        slot.len.store(mapping.len(), SeqCst);
        Some(Watch(slot))
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.0.len.store(0, SeqCst);
        self.0.start.store(0, SeqCst);
    }
}

/// How many mappings of this process have lost their content.
pub fn losses() -> usize {
    LOSSES.load(SeqCst)
}

/// Returns the handler that it replaces.
fn install_handler() -> libc::sigaction {
    // SAFETY: all zeros are a valid `sigaction`, and the handler has the signature that SA_SIGINFO asks for.
    unsafe {
        let mut own: libc::sigaction = std::mem::zeroed();
        own.sa_sigaction = on_bus_error as *const () as usize;
        own.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        let mut earlier = std::mem::zeroed();
        libc::sigaction(libc::SIGBUS, &own, &mut earlier);
        earlier
    }
}

/// When it returns, the read that failed is tried again.
extern "C" fn on_bus_error(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel passes a valid `siginfo_t`.
    let address = unsafe { (*info).si_addr() }.addr();
    if MAPPINGS
        .iter()
        .any(|slot| replace_if_holding(slot, address))
    {
        return;
    }
    if let Some(earlier) = EARLIER_HANDLER.get() {
        pass_on(earlier, signal, info, context);
    }
}

fn pass_on(
    earlier: &libc::sigaction,
    signal: c_int,
    info: *mut libc::siginfo_t,
    context: *mut c_void,
) {
    type Detailed = extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);
    type Plain = extern "C" fn(c_int);

    // SAFETY: `earlier` came from the kernel, and its flags tell which signature its handler has. `sigaction` and `raise`
    // may be called in a handler.
    unsafe {
        match earlier.sa_sigaction {
            libc::SIG_DFL | libc::SIG_IGN => {
                libc::sigaction(signal, earlier, std::ptr::null_mut());
                libc::raise(signal);
            }
            handler if earlier.sa_flags & libc::SA_SIGINFO != 0 => {
                std::mem::transmute::<usize, Detailed>(handler)(signal, info, context);
            }
            handler => std::mem::transmute::<usize, Plain>(handler)(signal),
        }
    }
}

fn replace_if_holding(slot: &Slot, address: usize) -> bool {
    let start = slot.start.load(SeqCst);
    let len = slot.len.load(SeqCst);
    // Another thread may have given the slot to a new mapping between the two reads.
    if !(start..start + len).contains(&address) || slot.start.load(SeqCst) != start {
        return false;
    }
    LOSSES.fetch_add(1, SeqCst);

    let flags = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANON;
    let place = std::ptr::with_exposed_provenance_mut(start);
    // SAFETY: the range is one whole read-only mapping of ours, which stays alive since this thread is reading it.
    unsafe { libc::mmap(place, len, libc::PROT_READ, flags, -1, 0) != libc::MAP_FAILED }
}
