//! The real engine in paused time, over a store that delays, fails, repeats and loses replies, with
//! hang-ups, panics and stalls.
//!
//! `IDEM_SEEDS` sets how many seeds run, and `IDEM_SEED` runs the one that a failure printed.

mod referee;
mod world;

use idem_tests::{
    count_from_env,
    stores::{Flaw, ModelStore},
};

fn violations(seed: u64, store: ModelStore) -> Vec<String> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build()
        .unwrap();
    runtime.block_on(world::run(seed, store))
}

#[test]
fn no_seed_breaks_a_rule() {
    let seeds = match std::env::var("IDEM_SEED") {
        Ok(seed) => vec![seed.parse().unwrap()],
        Err(_) => (0..count_from_env("IDEM_SEEDS", 300)).collect(),
    };
    for seed in seeds {
        let violations = violations(seed, ModelStore::default());
        assert!(violations.is_empty(), "IDEM_SEED={seed}: {violations:#?}");
    }
}

#[test]
fn without_an_owner_check_some_seed_does() {
    for flaw in [Flaw::RenewIgnoresOwner, Flaw::CompleteIgnoresOwner, Flaw::ReleaseIgnoresOwner] {
        let found = (0..300)
            .find_map(|seed| Some((seed, violations(seed, ModelStore::with_flaw(flaw)).pop()?)));
        println!("{flaw:?}: {found:?}");
        assert!(found.is_some(), "the simulation missed {flaw:?}");
    }
}
