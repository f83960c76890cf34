//! The command's allocator. A graph is very many small objects, on which glibc would spend a third of a conversion.
//!
//! Small blocks are cut from one pool, and a freed one joins the freeing thread's list for its size. The pool never
//! shrinks, so it is bounded. Large blocks, and all that come once the pool is used up, are the system's.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::ptr::{self, null_mut};
use std::sync::atomic::{AtomicPtr, AtomicUsize, Ordering::Relaxed};

/// Blocks are multiples of this, and aligned to it.
const STEP: usize = 16;
const CLASSES: usize = 32;
/// What a thread takes from the pool at a time.
const SHARE_BYTES: usize = 64 << 10;
const POOL_BYTES: usize = 256 << 20;

struct Heap;

#[global_allocator]
static HEAP: Heap = Heap;

/// Null until [`prepare`] has reserved it.
static POOL: AtomicPtr<u8> = AtomicPtr::new(null_mut());
static POOL_TAKEN: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    /// For each size, the block that was freed last. It starts with a pointer to the one before.
    static FREE: [Cell<*mut u8>; CLASSES] = const { [const { Cell::new(null_mut()) }; CLASSES] };
    /// Where the unused part of this thread's share starts and ends, as offsets into the pool.
    static SHARE: Cell<(usize, usize)> = const { Cell::new((0, 0)) };
}

/// Call it before starting any thread.
pub fn prepare() {
    use libc::{MAP_ANONYMOUS, MAP_NORESERVE, MAP_PRIVATE, PROT_READ, PROT_WRITE};
    // SAFETY: `mallopt` only sets numbers in the system's allocator, and the mapping is new memory that nothing else
    // refers to. Its pages cost nothing until they are touched.
    unsafe {
        // By default a thread's heap grows page by page.
        libc::mallopt(libc::M_TOP_PAD, 8 << 20);
        libc::mallopt(libc::M_MMAP_THRESHOLD, 16 << 20);
        let pool = libc::mmap(
            null_mut(),
            POOL_BYTES,
            PROT_READ | PROT_WRITE,
            MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE,
            -1,
            0,
        );
        if pool != libc::MAP_FAILED {
            // A second pool must not replace the first, whose blocks are in use.
            let _ = POOL.compare_exchange(
                null_mut(),
                on_huge_pages(pool.cast(), POOL_BYTES),
                Relaxed,
                Relaxed,
            );
        }
    }
}

/// Asks for the pages that save a large block most of its faults and address translations, and returns it.
fn on_huge_pages(block: *mut u8, size: usize) -> *mut u8 {
    const PAGE: usize = 4 << 10;
    const HUGE_PAGE: usize = 2 << 20;
    if size >= HUGE_PAGE && !block.is_null() {
        let before = block.addr() % PAGE;
        // SAFETY: this advice changes the content of no memory.
        unsafe {
            libc::madvise(
                block.wrapping_sub(before).cast(),
                before + size,
                libc::MADV_HUGEPAGE,
            )
        };
    }
    block
}

/// A block of class `n` has `n + 1` steps.
fn class_of(size: usize) -> usize {
    (size - 1) / STEP
}

fn is_pooled(block: *mut u8) -> bool {
    let pool = POOL.load(Relaxed);
    !pool.is_null() && block.addr().wrapping_sub(pool.addr()) < POOL_BYTES
}

/// Pool memory that has never been used.
fn cut(bytes: usize) -> Option<*mut u8> {
    let pool = ptr::NonNull::new(POOL.load(Relaxed))?;
    let (mut start, mut end) = SHARE.get();
    if end - start < bytes {
        start = POOL_TAKEN
            .fetch_update(Relaxed, Relaxed, |taken| {
                (taken < POOL_BYTES).then_some(taken + SHARE_BYTES)
            })
            .ok()?;
        end = start + SHARE_BYTES;
    }
    SHARE.set((start + bytes, end));
    Some(pool.as_ptr().wrapping_add(start))
}

// SAFETY: shares do not overlap, and a block is either in use or on exactly one thread's list, so none is handed out
// twice. A block is as large as any size in its class, and large and aligned enough for the list's pointer. The address
// tells whose a block is. The thread-locals have no destructors, so they never allocate and are always there.
unsafe impl GlobalAlloc for Heap {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let class = class_of(layout.size());
        if class >= CLASSES || layout.align() > STEP {
            return on_huge_pages(unsafe { System.alloc(layout) }, layout.size());
        }
        FREE.with(|lists| match lists[class].get() {
            block if block.is_null() => {
                cut((class + 1) * STEP).unwrap_or_else(|| unsafe { System.alloc(layout) })
            }
            block => lists[class].replace(unsafe { block.cast::<*mut u8>().read() }),
        })
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        if is_pooled(block) {
            FREE.with(|lists| unsafe {
                block
                    .cast::<*mut u8>()
                    .write(lists[class_of(layout.size())].replace(block))
            })
        } else {
            unsafe { System.dealloc(block, layout) }
        }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        if !is_pooled(block) {
            return on_huge_pages(unsafe { System.realloc(block, layout, size) }, size);
        }
        if class_of(size) == class_of(layout.size()) {
            return block;
        }
        unsafe {
            let moved = self.alloc(Layout::from_size_align_unchecked(size, layout.align()));
            if !moved.is_null() {
                ptr::copy_nonoverlapping(block, moved, size.min(layout.size()));
                self.dealloc(block, layout);
            }
            moved
        }
    }
}
