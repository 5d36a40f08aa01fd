//! Counts words in a context with a hard limit, and shows what a refusal looks like.

use hashbrown::HashMap;
use memctx::{Account, AllocSet, Bump, Limit, OutOfMemory, Root, allocator_api2::vec::Vec};

fn main() -> Result<(), OutOfMemory> {
    let server = Account::new("server", Limit::hard(64 << 20));
    let query = server.child("query", Limit::hard(1 << 20));
    let mut plan = Root::builder("plan", AllocSet::new()).account(&query).build()?;

    {
        let keys = plan.child("keys", Bump::new())?;
        let mut counts: HashMap<&str, u32, _, _> = HashMap::new_in(&plan);
        for word in "the quick fox and the lazy dog and the cat".split(' ') {
            if let Some(count) = counts.get_mut(word) {
                *count += 1;
            } else {
                // `insert` would abort if it were refused, so ask first.
                counts.try_reserve(1)?;
                counts.insert(keys.try_alloc_str(word)?, 1);
            }
        }
        println!("\"the\" occurs {} times among {} words", counts["the"], counts.len());
        print!("{}", plan.report());

        let mut too_much: Vec<u8, _> = Vec::new_in(&plan);
        if let Err(error) = too_much.try_reserve(2 << 20) {
            println!("{}", OutOfMemory::from(error));
        }
    }

    plan.reset();
    println!(
        "after a reset the server holds {} bytes; its peak was {}",
        server.used(),
        server.peak()
    );
    Ok(())
}
