//! Keeps glibc's allocator from holding on to what a list or a first load needed only for a moment.

#![allow(unsafe_code)]

/// Call it before any thread starts.
pub fn configure() {
    // Left alone, the threshold rises to the largest block ever freed, and later ones never go back to the kernel.
    #[cfg(target_env = "gnu")]
    // SAFETY: `mallopt` takes two integers, and touches only the allocator's own settings.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 1 << 20);
    }
}

/// Gives free pages back to the kernel.
pub fn trim() {
    #[cfg(target_env = "gnu")]
    // SAFETY: `malloc_trim` takes the allocator's locks, and releases only memory that is free.
    unsafe {
        libc::malloc_trim(0);
    }
}
