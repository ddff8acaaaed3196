//! Drives the example's library with commands on standard input, and answers each with a line.
//!
//!     update CACHE BASE LAYERS TIMES | drop CACHE | panic
//!
//! The test writes `report`, which gives each field the value BASE plus its place in the list.

use std::collections::HashMap;
use std::time::Duration;

use kvgauge_sender::eredu::{CacheLayerResidencyReport, CacheLayerResidencyStats, CacheResidencyReport};
use kvgauge_sender::{Reporter, Settings};

include!("../filled.rs");

fn main() {
    let reporter = Reporter::start(Settings {
        url: std::env::args().nth(1).unwrap(),
        source: "rust".into(),
        model: "m".into(),
        device_budget_bytes: 10_000.try_into().unwrap(),
        token_file: std::env::args().nth(2).map(Into::into),
    });
    let mut caches = HashMap::new();
    for line in std::io::stdin().lines().map(Result::unwrap) {
        let numbers: Vec<u64> = line.split(' ').skip(1).map(|word| word.parse().unwrap()).collect();
        match numbers[..] {
            [cache, base, layers, times] => {
                let tracked = caches.entry(cache).or_insert_with(|| reporter.track());
                (0..times).for_each(|_| tracked.update(report(base, layers as usize)));
            }
            [cache] => drop(caches.remove(&cache)),
            _ => panic!("as asked"),
        }
        println!("done");
    }
}
