//! Damages a spill file while it is in use. Every group given out must be right, and the end must
//! be either all of them or `Error::Corrupt`.

#![no_main]

use std::{
    io::{self, IoSlice},
    sync::{Arc, Mutex},
};

use arbitrary::Arbitrary;
use libfuzzer_sys::fuzz_target;
use memctx::aggregate::{Aggregator, Error, List, MIN_LIMIT, SpillFile, Storage};

#[derive(Arbitrary, Debug)]
struct Script {
    seed: u64,
    keys: u16,
    rounds: u8,
    /// One is done before each batch of groups is pulled.
    damage: Vec<Option<Damage>>,
}

#[derive(Arbitrary, Debug)]
enum Damage {
    Flip { at: u32, bit: u8 },
    Overwrite { at: u32, bytes: Vec<u8> },
    Copy { from: u32, to: u32, len: u16 },
    Truncate { at: u32 },
}

impl Damage {
    fn apply(&self, file: &mut Vec<u8>) {
        let size = file.len();
        let place = |at: u32| at as usize % size;
        match *self {
            _ if size == 0 => {}
            Self::Flip { at, bit } => file[place(at)] ^= 1 << (bit % 8),
            Self::Overwrite { at, ref bytes } => {
                file[place(at)..].iter_mut().zip(bytes).for_each(|(old, new)| *old = *new);
            }
            Self::Copy { from, to, len } => {
                let (from, to) = (place(from), place(to));
                file.copy_within(from..from + usize::from(len).min(size - from.max(to)), to);
            }
            Self::Truncate { at } => file.truncate(place(at)),
        }
    }
}

#[derive(Clone, Default)]
struct File(Arc<Mutex<Vec<u8>>>);

impl Storage for File {
    fn create(&self) -> io::Result<Box<dyn SpillFile>> {
        Ok(Box::new(self.clone()))
    }
}

impl SpillFile for File {
    fn write_at(&mut self, offset: u64, buffers: &[IoSlice<'_>]) -> io::Result<usize> {
        let mut file = self.0.lock().unwrap();
        let mut cursor = io::Cursor::new(&mut *file);
        cursor.set_position(offset);
        io::Write::write_vectored(&mut cursor, buffers)
    }

    fn read_at(&mut self, offset: u64, buffer: &mut [u8]) -> io::Result<usize> {
        let file = self.0.lock().unwrap();
        io::Read::read(&mut file.get(offset as usize..).unwrap_or_default(), buffer)
    }
}

fn run(script: &Script) -> Result<(), Error> {
    let (keys, rounds) = (u32::from(script.keys % 16_384), u32::from(script.rounds % 3) + 1);
    let file = File::default();
    let builder = Aggregator::<u32, _>::builder(List::<[u32; 8]>::new());
    let mut lists = builder.limit(MIN_LIMIT).seed(script.seed).storage(file.clone()).build()?;
    lists.push_batch((0..keys * rounds).map(|row| (row % keys, [row; 8])))?;
    lists.spill()?;

    let (mut groups, mut seen) = (lists.finish(), vec![false; keys as usize]);
    let mut damage = script.damage.iter();
    loop {
        if let Some(Some(damage)) = damage.next() {
            damage.apply(&mut file.0.lock().unwrap());
        }
        let more = groups.next_batch(512, |key, list| {
            assert!(!std::mem::replace(&mut seen[key as usize], true));
            assert!(list.eq((0..rounds).map(|round| [round * keys + key; 8])));
        })?;
        if !more {
            assert!(seen.iter().all(|&seen| seen));
            return Ok(());
        }
    }
}

fuzz_target!(|script: Script| {
    if let Err(error) = run(&script) {
        let damaged = script.damage.iter().any(Option::is_some);
        assert!(damaged && matches!(error, Error::Corrupt), "{error}");
    }
});
