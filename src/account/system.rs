//! A limit that follows the memory of the machine, or of the container.

use std::io;

use sysinfo::{MemoryRefreshKind, ProcessRefreshKind, ProcessesToUpdate, RefreshKind, System};

use super::Limit;

impl Limit {
    /// A hard limit of `fraction` of the memory that this process may use.
    ///
    /// That is the machine's memory, without swap. On Linux it is instead the lowest limit of the
    /// process's cgroup and of those above it, if that is less, as in a container. It is read now,
    /// so call this again after a container has been resized. Leave room for what no account is
    /// charged: stacks, the ordinary heap, and the [pool's](crate::Pool) cache.
    ///
    /// This needs the `system-memory` feature.
    ///
    /// ```
    /// use memctx::{Account, Limit};
    ///
    /// let server = Account::new("server", Limit::fraction_of_memory(0.7)?);
    /// assert!(server.available() < usize::MAX);
    /// # Ok::<(), std::io::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If `fraction` is not above 0 and at most 1, or the system does not tell its memory.
    pub fn fraction_of_memory(fraction: f64) -> io::Result<Self> {
        if !(fraction > 0.0 && fraction <= 1.0) {
            let problem = format!("a fraction of memory is above 0 and at most 1, not {fraction}");
            return Err(io::Error::new(io::ErrorKind::InvalidInput, problem));
        }
        let memory = process_memory().map_err(|error| io::Error::other(error.to_string()))?;
        // A 32-bit process cannot address all of a larger machine's memory. The cap is one below
        // `usize::MAX`, because that value would mean no limit.
        let memory = usize::try_from(memory).unwrap_or(usize::MAX - 1);
        Ok(Self::hard(((memory as f64 * fraction) as usize).min(memory)))
    }
}

fn process_memory() -> Result<u64, sysinfo::Error> {
    let ram = RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram());
    let (mut system, pid) = (System::new_with_specifics(ram)?, sysinfo::get_current_pid()?);
    let nothing = ProcessRefreshKind::nothing().without_tasks();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, nothing);
    let cgroup = system.process(pid).and_then(|process| process.cgroup_limits());
    let memory = cgroup.map_or(system.total_memory(), |cgroup| cgroup.total_memory);
    Some(memory).filter(|&memory| memory > 0).ok_or("the system does not tell its memory".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fraction_is_taken_of_no_more_than_the_machine_has() {
        let bytes = |fraction| Limit::fraction_of_memory(fraction).unwrap().hard_bytes().unwrap();
        assert_eq!(bytes(0.25), bytes(1.0) / 4);
        if cfg!(target_os = "linux") {
            let info = std::fs::read_to_string("/proc/meminfo").unwrap();
            let kib: usize = info.split_whitespace().nth(1).unwrap().parse().unwrap();
            assert!((1 << 20..=kib << 10).contains(&bytes(1.0)));
        }
    }

    #[test]
    fn a_percentage_or_no_number_is_refused() {
        for fraction in [80.0, 0.0, -0.5, f64::NAN] {
            let error = Limit::fraction_of_memory(fraction).unwrap_err();
            assert_eq!(error.kind(), io::ErrorKind::InvalidInput, "{fraction}");
        }
    }
}
